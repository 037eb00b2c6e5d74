"""Putting an MTP head on a trunk, and taking it off."""
