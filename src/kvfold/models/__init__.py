"""A model as kvfold runs it: a program of operations over named weights."""
