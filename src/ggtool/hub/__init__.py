"""Files on the Hugging Face hub."""
