"""Measure each rounding site of a run's integer model on windows of a table."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError
from minqat.forecast.deployed import windows_for
from minqat.forecast.saved import TRAINING_FILE, TrainingState
from minqat.forecast.tables.source import Data
from minqat.forecast.windows import evenly
from minqat.integer.audit import SiteAudit, audit, site_facts
from minqat.integer.lowering import lower
from minqat.integer.model import IntegerModel
from minqat.integer.network import Network
from minqat.quant.prepare import Prepared

_WINDOWS = 32
_AT_A_TIME = 4  # an audit holds every value of three models at once


def _learned(network: Network) -> list[object]:
    """Grids and weights. Tables are left out, because another machine's libm may round an entry differently."""
    return [(layer.grids, np.asarray(layer.constants.get("weight", 0)).tobytes()) for layer in network.layers]


def simulation_of(model: IntegerModel, folder: Path) -> Prepared:
    """The prepared model that was converted to this one, from the training file of its run."""
    path = folder / TRAINING_FILE
    if not path.is_file():
        raise MinqatError(
            f"Comparing with float needs the run's float weights, and there is no {path}. "
            "Inspect the model in the folder that minqat train wrote."
        )
    prepared = TrainingState.load(path).final().prepared_model()
    if _learned(lower(prepared).network) != _learned(model.network):
        raise MinqatError(f"{path} is from another run than the model beside it.")
    return prepared


def _pooled(parts: Sequence[SiteAudit], sizes: Sequence[int]) -> dict[str, Any]:
    figures = [[part.power, part.noise, part.clipped, part.differing] for part in parts]
    power, noise, clipped, differing = np.average(figures, 0, sizes).tolist()
    return site_facts(parts[0].name, parts[0].grid, power, noise, clipped, max(part.gap for part in parts), differing)


def audit_on_table(model: IntegerModel, folder: Path, data: Data, **spelling: Any) -> dict[str, Any]:
    """The figures of `SiteAudit`, over windows spread evenly through the whole table."""
    windows = windows_for(model, data, spelling)
    prepared, encoding = simulation_of(model, folder), windows.encoding
    origins = evenly(windows.origins(None, 1), _WINDOWS)
    if not origins.size:
        raise MinqatError(f"Too few rows: no series has {encoding.lookback} steps and then {encoding.horizon}.")
    pieces = [origins[at : at + _AT_A_TIME] for at in range(0, len(origins), _AT_A_TIME)]
    model.forecast_batches(windows.batches(origins))  # for its warnings
    audits = [[site._replace(values=np.zeros(0)) for site in audit(prepared, windows.cut(x).inputs)] for x in pieces]
    return {"windows": len(origins), "sites": [_pooled(parts, list(map(len, pieces))) for parts in zip(*audits)]}
