"""Saving a model for inference, and running it without its source."""
