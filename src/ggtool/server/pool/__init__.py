"""Which models are loaded, and the child process of each: sleep, switching and crashes."""
