"""The samples' part of the weights: summing it, and taking it out of the store's old models."""
