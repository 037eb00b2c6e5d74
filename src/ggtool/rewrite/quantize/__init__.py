"""Writing a model in other tensor types."""
