"""The HTTP server: four protocols in front of one engine."""
