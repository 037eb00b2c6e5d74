"""Jobs that join the layers."""
