"""A Trainer that continues the user's run on the retained data. It knows no method, only their hooks."""
