"""The terminal chat and batches, over a model in this process or on a server."""
