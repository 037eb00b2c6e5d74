"""The prompt cache, and saved slots."""
