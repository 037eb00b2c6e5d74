"""Settings, from flags and recipe files."""
