"""Answers a file of questions about documents, in one process or on Ray."""
