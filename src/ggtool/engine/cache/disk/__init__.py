"""The prompt cache on disk. docs/dev/formats.md describes its files."""
