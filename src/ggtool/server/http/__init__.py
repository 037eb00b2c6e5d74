"""The app, its guards, request bodies and streams."""
