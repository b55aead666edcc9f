"""Fits the projections that `Cache(model, latent=...)` uses."""
