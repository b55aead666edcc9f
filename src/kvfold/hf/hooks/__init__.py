"""What `attach` puts into a model."""
