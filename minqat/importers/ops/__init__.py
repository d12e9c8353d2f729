"""How each foreign op is written in minqat's. Importing this fills the table."""

from minqat.importers.ops import quantized, tflite
from minqat.importers.ops.registry import TRANSLATIONS

__all__ = ["TRANSLATIONS", "quantized", "tflite"]
