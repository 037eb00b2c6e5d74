"""What is in a model file, and the jobs that rewrite one: graft, convert, quantize."""
