"""The phases of a run: train in float, calibrate, fine-tune with QAT. Each keeps its best model on validation."""

from __future__ import annotations

import copy
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from minqat import nn
from minqat.core.errors import MinqatError, NotFiniteError
from minqat.core.op import Array
from minqat.core.tape import no_grad
from minqat.core.tensor import Tensor
from minqat.forecast.naive import best_season
from minqat.forecast.saved import History
from minqat.forecast.scores import q_risks
from minqat.forecast.seen import SEEN, Record, first_unseen
from minqat.forecast.settings import Settings
from minqat.forecast.split import TEST, TRAINING, VALIDATION, TimeSplit
from minqat.forecast.tft import TFT
from minqat.forecast.training.checkpointer import Checkpointer
from minqat.forecast.windows import Windows, evenly
from minqat.integer.model import IntegerModel
from minqat.quant.prepare import Prepared, prepare
from minqat.quant.ptq.calibration import calibrate
from minqat.runtime.memory import spelled
from minqat.runtime.plan import Plan

log = logging.getLogger("minqat")

Progress = Callable[[str, int, int, str], None]  # (phase, steps done, steps in all, a short status)
Loss = Callable[..., Tensor]  # of a training batch
Model = TypeVar("Model", bound=nn.Module)
_VALIDATION_WINDOWS = 384
_VALIDATED_SERIES = 4096  # at most, besides those that these windows reach
_TEST_PIECE = 4096  # windows
_CHECKS = 10  # validations in each phase
_TIMED_STEPS = 200  # the latest ones


def validation_windows(windows: Windows) -> Array:
    """Evenly spread, and then the middle window of each series that those pass over."""
    origins = windows.origins(VALIDATION, 1)
    spread = evenly(origins, _VALIDATION_WINDOWS)
    if windows.split == TimeSplit():  # a run of release 0.1 goes on with the windows that it began with
        return spread
    series, firsts, counts = np.unique(windows.series_of(origins), return_index=True, return_counts=True)
    passed_over = ~np.isin(series, windows.series_of(spread))
    return np.union1d(spread, evenly(origins[(firsts + counts // 2)[passed_over]], _VALIDATED_SERIES))


def _unseen_test_windows(windows: Windows, seen: Record | None) -> Array:
    """A float model from another run may have learned from rows that are this table's last."""
    spans = windows.edges[:, TEST:].copy()
    if seen is not None:
        spans[:, 0] = np.maximum(spans[:, 0], first_unseen(seen, windows.panel))
    if not (origins := windows.origins_within(spans, windows.encoding.horizon)).size:
        raise MinqatError(
            "The float model was trained or chosen on this table's test rows, so none is left to score it on. Give a "
            "table that goes on further, or train without --from."
        )
    if skipped := int((spans[:, 0] - windows.edges[:, TEST]).sum()):
        log.warning("%d test rows trained or chose the float model, and are not scored.", skipped)
    return origins


class Trainer:
    def __init__(self, windows: Windows, checkpointer: Checkpointer, progress: Progress | None) -> None:
        self.windows, self.checkpointer, self.settings = (
            windows,
            checkpointer,
            (settings := checkpointer.checkpoint.settings),
        )
        self.resources, self.mpi = (
            checkpointer.checkpoint.machines[checkpointer.ranks.rank],
            checkpointer.ranks.size > 1,
        )
        self._limits: dict[str, Any] = {"threads": self.resources.threads, "max_memory": self.resources.max_memory}
        self.progress: Progress = progress or (lambda *_: None)
        self.training = windows.origins(TRAINING, 1)
        self.validation = validation_windows(windows)
        if not (self.training.size and self.validation.size and windows.origins(TEST, settings.horizon).size):
            needed = max(-(-(settings.lookback + settings.horizon) * 10 // 7), settings.lookback + 3 * settings.horizon)
            raise MinqatError(
                f"Too few rows: a lookback of {settings.lookback} and a horizon of {settings.horizon} need a series of "
                f"about {needed} measured steps to train, validate and test, and the longest has "
                f"{np.ptp(windows.edges, axis=1).max()}. Lower --lookback or --horizon."
            )
        self.test = _unseen_test_windows(windows, checkpointer.checkpoint.states.get(SEEN))
        windows.warn_of_unused(self.training, "too few training rows to learn from")
        self.naive_season = best_season(windows, self.validation)

    def with_settings(self, settings: Settings) -> Trainer:
        other = copy.copy(self)
        other.settings = settings
        return other

    def batches(self, stream: int, first: int = 0) -> Iterator[tuple[Array, ...]]:
        """Endless random training batches. Each depends only on the seed, the stream and its number."""
        for number in range(first, 2**62):
            rng = np.random.default_rng([self.settings.seed, stream, number])
            yield self.windows.training_batch(rng.choice(self.training, self.settings.batch))

    def test_forecast(self, label: str, model: nn.Module | IntegerModel) -> Array:
        """On the test windows, with progress if they are many."""
        network, pieces = Plan(model.eval(), **self._limits) if isinstance(model, nn.Module) else model, []
        for start in range(0, len(self.test), _TEST_PIECE):
            pieces.append(self.windows.forecast(network, self.test[start : start + _TEST_PIECE]))
            if len(self.test) > _TEST_PIECE:
                self.progress(f"test {label}", start + len(pieces[-1]), len(self.test), "")
        return np.concatenate(pieces)

    def require_memory(self, model: TFT, widths: Sequence[Settings]) -> None:
        """Find out now, and not after the float phase, that a later one cannot keep within `max_memory`."""
        if (limit := self.resources.max_memory) is None:
            return
        batch = [array[:2] for array in next(self.batches(0))]
        split: dict[str, Any] = {"micro_batch": 1, "threads": 1}
        needs = [nn.TrainStep(self._loss(model), nn.SGD(model.parameters()), **split).nbytes(*batch)]
        for settings in widths:
            prepared = prepare(model, model.example(), settings.recipe())
            prepared.quantizing = False  # only a switch: the plan is the same, and needs no ranges
            needs.append(Plan(prepared, **split).nbytes(*batch[:-2]))
            if settings.qat_steps:
                loss = self.with_settings(settings)._loss(prepared, model)
                needs.append(nn.TrainStep(loss, nn.SGD(prepared.parameters()), **split).nbytes(*batch))
        if max(needs) > limit:
            mend = "" if self.resources.checkpoint_activations else ", try --checkpoint-activations"
            raise MinqatError(
                f"One sample at a time needs {spelled(max(needs))}, but max_memory is {spelled(limit)}. "
                f"Allow more{mend}, or lower --lookback or --hidden."
            )

    def train_float(self, model: TFT) -> History:
        return self._fit("float", model, self._loss(model), self.settings.steps, self.settings.lr, stream=0)

    def calibrated(self, model: TFT) -> Prepared:
        recipe = self.settings.recipe()
        phase = f"calibrate {self.settings.bits}"
        self.progress(phase, 0, recipe.calibration_batches, "")
        prepared = prepare(model, model.example(), recipe)
        calibrate(prepared, self.batches(1), mpi=self.mpi, **self._limits)
        self.progress(phase, recipe.calibration_batches, recipe.calibration_batches, "")
        return prepared

    def fine_tuned(self, phase: str, model: Model, teacher: TFT) -> tuple[Model, History]:
        """A copy after the QAT phase's steps. Given a float model, this is the control for those steps."""
        tuned, settings = copy.deepcopy(model), self.settings
        loss = self._loss(tuned, teacher.eval())
        return tuned, self._fit(phase, tuned, loss, settings.qat_steps, settings.fine_tuning_lr(), stream=2)

    def _loss(self, model: nn.Module, teacher: TFT | None = None) -> Loss:
        quantiles, share = self.settings.quantiles, self.settings.distillation

        def loss(*batch: Tensor) -> Tensor:
            *inputs, target, weights = batch
            if teacher is None or not share:
                return nn.pinball_loss(model(*inputs), target, quantiles, weights)
            with no_grad():
                taught = teacher(*inputs)
            forecast = model(*inputs)
            # Half the distance is the pinball loss of a median, so the two terms are of one size.
            distance = abs(forecast - taught).mean() / 2
            return (1 - share) * nn.pinball_loss(forecast, target, quantiles, weights) + share * distance

        return loss

    def _fit(self, phase: str, model: nn.Module, loss: Loss, steps: int, lr: float, stream: int) -> History:
        """Do what the checkpoint has left of a phase, and leave the model at its best."""
        checkpoint = self.checkpointer.checkpoint
        if phase not in checkpoint.history or phase == checkpoint.running:
            with self.checkpointer.phase(phase):
                self._take_steps(phase, model.train(), loss, steps, lr, stream)
        model.load_state_dict(checkpoint.states[phase])
        model.eval()
        return checkpoint.history[phase]

    def _take_steps(self, phase: str, model: nn.Module, loss: Loss, steps: int, lr: float, stream: int) -> None:
        checkpointer = self.checkpointer
        optimizer = nn.Adam(model.parameters(), nn.cosine_schedule(lr, steps, warmup=steps // 20), clip_norm=1.0)
        history = checkpointer.checkpoint.history.setdefault(phase, History())
        split = checkpointer.restore(model, optimizer) if history.losses else None
        step = nn.TrainStep(loss, optimizer, mpi=self.mpi, **self._limits | (split._asdict() if split else {}))
        network, seconds = Plan(model, **self._limits), deque[float](maxlen=_TIMED_STEPS)
        checks, first = {steps * check // _CHECKS for check in range(_CHECKS + 1)}, len(history.losses)
        self.progress(phase, 0, steps, "")
        if not first:
            self._validate(phase, model, step, network)
        for done, batch in zip(range(first + 1, 0 if checkpointer.failure else steps + 1), self.batches(stream, first)):
            start = time.perf_counter()
            try:
                history.losses.append(step(*batch))
            except NotFiniteError as error:
                history.failure = f"Training failed in step {done} of {phase}. {error}"
                return
            seconds.append(time.perf_counter() - start)
            history.ms_per_step = 1000 * statistics.median(list(seconds)[1:] or seconds)  # the first one compiles
            if done in checks:
                self._validate(phase, model, step, network)
            latest, best = (history.validation[at] for at in (max(history.validation), history.kept_step))
            status = f"loss {np.mean(history.losses[-20:]):.4f}, validation {latest:.4f}, best {best:.4f}"
            self.progress(phase, done, steps, status)
            checkpointer.after_step(model, step)

    def _validate(self, phase: str, model: nn.Module, step: nn.TrainStep, network: Plan) -> None:
        """Score the model, and keep it if it is the phase's best."""
        checkpoint, ranks = self.checkpointer.checkpoint, self.checkpointer.ranks
        if ranks.size > 1:  # processors of different kinds round an update differently, and would drift apart
            model.load_state_dict(ranks.on_first(model.state_dict))
            step.optimizer.load_state_dict(ranks.on_first(step.optimizer.state_dict))
        taking_turns = self.resources.max_memory is not None  # the two plans together must stay within it
        if taking_turns:
            step.release()
        model.eval()
        share = np.array_split(self.validation, ranks.size)[ranks.rank]
        with np.errstate(all="ignore"):  # a model that is diverging scores NaN, and is not kept
            forecasts = ranks.gather(self.windows.forecast(network, share) if share.size else None)
            forecast = np.concatenate([each for each in forecasts if each is not None])
            risk = float(q_risks(forecast, self.windows.actual(self.validation), self.settings.quantiles).mean())
        if taking_turns:
            network.release()
        history = checkpoint.history[phase]
        history.validation[done := len(history.losses)] = risk
        if not done or risk < history.validation[history.kept_step]:
            history.kept_step, checkpoint.states[phase] = done, model.state_dict()
        model.train()
