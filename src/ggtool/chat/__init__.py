"""A turn, a conversation, the terminal."""
