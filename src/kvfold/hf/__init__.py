"""The transformers integration, and the only code that imports it."""
