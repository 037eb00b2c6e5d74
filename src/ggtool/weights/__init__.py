"""What running a model needs too: architectures, rotation, codecs."""
