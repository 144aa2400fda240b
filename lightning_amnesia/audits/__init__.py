"""Audits: attacks that test what a model still knows. They sit above requests, which import none of this."""
