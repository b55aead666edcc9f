"""A model's folder, and the FP8 scales in it."""
