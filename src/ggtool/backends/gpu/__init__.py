"""What the GPU back ends share: layouts, and the launches that each op becomes."""
