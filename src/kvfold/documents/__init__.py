"""Users' files to text."""
