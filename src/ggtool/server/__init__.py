"""HTTP routes: one adapter per API onto the engine's request and events."""
