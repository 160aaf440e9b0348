"""dy2st itself, as a traced function meets it."""

from dy2st.state.libraries import OWN_PACKAGE, PureLibrary


class Own(PureLibrary):
    """`Print` and `tap` take arrays. What switches, saves or compares is for the outside."""

    packages = (OWN_PACKAGE,)
    impure = ("enable_to_static", "save", "load", "compare")
    takes_arrays = has_inert_objects = keeps_books = True
