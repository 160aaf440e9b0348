"""What rewritten code calls. With no trace active, each hook does just what Python would.

The constructs of a language nest, so the modules here reach each other through the tables of
`dy2st.values.operations`. Importing `hooks` registers all their rules.
"""
