"""A task for each integer op. Importing this fills `TASKS`."""

from minqat.export.c.layers import by_row, by_value, moves, products, recurrent, windows

__all__ = ["by_row", "by_value", "moves", "products", "recurrent", "windows"]
