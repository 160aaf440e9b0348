"""Turning traced branches and loops into `lax.cond`, `while_loop` and `scan`."""
