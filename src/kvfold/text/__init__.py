"""Conversations to tokens, and tokens to reasoning, text and calls."""
