"""JAX building blocks that know nothing of rewritten code."""
