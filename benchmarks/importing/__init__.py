"""How faithfully models are imported. docs/importing.md has the figures."""
