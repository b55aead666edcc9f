"""Files: saved caches, the prefix store, and the scales in checkpoints."""
