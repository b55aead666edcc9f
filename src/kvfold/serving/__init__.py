"""Answers many requests at once on one model: the engine, and the protocols that lead to it."""
