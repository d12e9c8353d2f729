"""Observers watch values go by and say what range a grid should cover."""

from minqat.quant.observers.clipping import MSE, Entropy, MeanStd, Percentile
from minqat.quant.observers.extremes import MinMax, MovingAverage
from minqat.quant.observers.loading import load
from minqat.quant.observers.observer import Observer
from minqat.quant.observers.ranges import Ranges
from minqat.quant.observers.statistics import Statistics

__all__ = [
    "MSE",
    "Entropy",
    "MeanStd",
    "MinMax",
    "MovingAverage",
    "Observer",
    "Percentile",
    "Ranges",
    "Statistics",
    "load",
]
