"""Streamed requests to a real server, whose card is simulated. `gpu.py --count` runs them."""
