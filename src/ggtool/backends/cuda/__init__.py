"""The CUDA device, through the driver API and NVRTC."""
