"""Python's built-in functions on traced values."""
