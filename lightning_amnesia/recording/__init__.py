"""Turning a training run into a store."""
