"""The jobs behind the command line."""
