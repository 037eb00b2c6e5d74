"""Timing, tuning and checking a model or a machine."""
