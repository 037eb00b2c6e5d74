"""A conversation with a local model, and the terminal that shows it."""
