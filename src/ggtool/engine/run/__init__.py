"""What one step of the engine does: choose the slots, encode their images, and run a round."""
