"""The passes that `prepare` runs over a model's graph."""
