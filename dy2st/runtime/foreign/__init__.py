"""Calls into code that is not converted."""
