"""Your own text: reading it, splitting it, and finding its overlap with training text."""
