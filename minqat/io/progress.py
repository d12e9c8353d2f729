"""How long work tells its caller where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int, str], None]  # (phase, steps done, steps in all, a short status)
