"""From a function's source to its rewritten code. Nothing here imports JAX."""
