"""What kvfold puts on a model, and the steps that it then runs."""
