"""`ggtool doctor`: checks of this machine's devices, and of a model on them."""
