"""Runs sequences through a model: a step is planned, run and committed, and then the policies act."""
