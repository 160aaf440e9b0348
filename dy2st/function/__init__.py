"""The decorator: its programs, their cache, the fast call, fallback and explanations."""
