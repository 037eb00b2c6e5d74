"""The HTTP server. This process speaks HTTP and turns text into tokens, and each loaded model is its child."""
