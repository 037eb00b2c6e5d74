"""Forward passes, written once against the ops."""
