"""What kvfold needs to know about a transformers model."""
