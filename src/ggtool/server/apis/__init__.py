"""Adapters from each API to the engine's request, and from its events to that API's replies."""
