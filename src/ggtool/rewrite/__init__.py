"""Jobs that write a model file, and what they share."""
