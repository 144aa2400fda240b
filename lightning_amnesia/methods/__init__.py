"""The ways to serve a request."""
