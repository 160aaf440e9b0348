"""Large packages that no trace has use for."""

from dy2st.state.libraries import Library


class Tools(Library):
    """A call of theirs is refused at once, where rewriting them would only be refused later."""

    packages = tuple(
        "pandas sklearn matplotlib tqdm torch tensorflow orbax absl rich pytest _pytest "
        "IPython gast astor".split()
    )
