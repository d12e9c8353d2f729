"""Whole jobs that make something smaller."""
