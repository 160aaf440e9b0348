"""The rules of each kind of traced value."""
