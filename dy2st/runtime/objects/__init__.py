"""Python's object protocol, step by step, on shadows."""
