"""From settings to a model that is ready to load: its files, defaults, device and memory plan."""
