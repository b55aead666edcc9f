"""Turns what a model's files hold into transformers' own objects."""
