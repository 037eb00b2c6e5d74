"""Reading and writing GGUF and safetensors."""
