"""The unlearning methods, and the `Session` through which they change a model."""
