"""`ggtool batch`: a file of prompts in, and a file of answers out."""
