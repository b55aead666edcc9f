"""A model's weights: quantised ones, adapters, and what is read from them."""
