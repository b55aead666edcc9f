"""The files of a prefix store."""
