"""Users' files to text, and text to prompts and samples of tokens."""
