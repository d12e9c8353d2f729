"""Public models at four bits and fewer, with no labels."""
