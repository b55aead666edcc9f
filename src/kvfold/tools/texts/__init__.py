"""Users' text: from files and rows to samples of tokens."""
