"""NumPy's and Python's random streams as graphs, for draws that a loop or a branch makes."""
