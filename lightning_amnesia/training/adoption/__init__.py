"""Making a store for a model that was trained without the callback."""
