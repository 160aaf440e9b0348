"""The table that `Model.summary` prints."""

from dy2st.training.network import Network


def summarize(network: Network) -> tuple[str, dict[str, int]]:
    arrays, weights = network.read(), set(network.survey.weights)
    rows = [("Array", "Shape", "Dtype", "Trained", "Size")]
    rows += [
        (name, str(list(a.shape)), str(a.dtype), "yes" if name in weights else "no", f"{a.size:,}")
        for name, a in arrays.items()
    ]
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]) for row in rows]
    total = sum(array.size for array in arrays.values())
    trained = sum(arrays[name].size for name in weights)
    rule = "-" * len(lines[0])
    text = "\n".join([lines[0], rule, *lines[1:], rule, f"{total:,} values, {trained:,} trained"])
    return text, {"total_params": total, "trainable_params": trained}
