"""Repeating recorded steps without the forgotten samples."""
