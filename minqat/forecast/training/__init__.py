"""A run: its setup, its phases, its checkpoints and its results."""
