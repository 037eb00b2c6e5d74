"""From typed messages to the engine's request, and from its events back to a reply."""
