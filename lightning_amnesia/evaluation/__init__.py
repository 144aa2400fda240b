"""Reading a model's losses and margins, and judging from them what it has forgotten and whether it was harmed."""
