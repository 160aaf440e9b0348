"""Python's compound statements, run or staged."""
