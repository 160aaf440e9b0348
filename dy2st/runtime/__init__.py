"""What rewritten code calls. With no trace active, each hook does just what Python would.

The modules here call each other as the constructs of a language nest, so they import one another
as modules, not by name.
"""
