"""A cache to and from a file."""
