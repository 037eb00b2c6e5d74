"""Reading a Hugging Face checkpoint as a GGUF."""
