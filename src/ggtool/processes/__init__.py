"""The one way to start a child process and talk to it, and workers that are built on it."""
