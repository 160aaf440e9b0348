"""The kinds of value that exist only in a trace, and the tables of operations on them."""
