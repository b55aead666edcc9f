"""A layer's history in pages, and the interface on plain tensors."""
