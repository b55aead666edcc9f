"""The prefix store, for a model."""
