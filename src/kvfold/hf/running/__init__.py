"""Loading and running a model for the tools."""
