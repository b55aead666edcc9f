"""A forward pass with a kvfold cache, from the checks of its input to the state that it leaves."""
