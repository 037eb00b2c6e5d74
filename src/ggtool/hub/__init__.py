"""Remote files and the download cache."""
