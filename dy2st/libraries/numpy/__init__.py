"""NumPy and SciPy on traced data, at NumPy's own dtypes. `evaluation.py` is the way in."""
