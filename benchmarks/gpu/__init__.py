"""Everything that needs a real GPU: python -m benchmarks.gpu."""
