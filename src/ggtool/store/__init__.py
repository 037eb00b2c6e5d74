"""The cache folder, with every kind of entry."""
