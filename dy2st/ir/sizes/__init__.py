"""Sizes that are known only when a program runs, in a form that JAX accepts in a shape."""
