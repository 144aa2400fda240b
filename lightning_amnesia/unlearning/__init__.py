"""Serving a deletion request."""
