"""The files that models come in: finding them, and reading their weights."""
