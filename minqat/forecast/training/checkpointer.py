"""Keep a run's checkpoint up to date: at intervals, after each phase, and when a signal asks the run to stop."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from minqat import nn
from minqat.core.errors import MinqatError
from minqat.forecast.saved import CHECKPOINT_FILE, Checkpoint
from minqat.forecast.seen import SEEN
from minqat.io.files import make_folder, remove_partials
from minqat.runtime.memory import Split
from minqat.runtime.ranks import Ranks

log = logging.getLogger("minqat")

_ECHO = 1.0  # seconds in which a signal counts once: `timeout` sends it to the process, and then to its group


class Checkpointer:
    """The trainer writes its progress into `checkpoint`. With no `folder`, nothing is saved."""

    def __init__(self, checkpoint: Checkpoint, folder: Path | None, ranks: Ranks) -> None:
        self.checkpoint, self.folder, self.ranks = checkpoint, folder, ranks
        self._saved_at = time.monotonic()
        self._signal, self._signalled_at = 0, 0.0
        self._training = False

    @property
    def failure(self) -> str | None:
        return next((each.failure for each in self.checkpoint.history.values() if each.failure), None)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C ends the block with KeyboardInterrupt and SIGTERM with SystemExit, once all progress is saved."""
        able = self.folder is not None and threading.current_thread() is threading.main_thread()
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
        handlers = {number: signal.signal(number, self._on_signal) for number in numbers if able}
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if self._signal:
                log.info("Stopped. To go on, run the same command with --resume.")
            raise
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
            # Between phases everything is on disk already. Ranks must agree on where they stop.
            if not self._training and self.ranks.size == 1:
                self._stop()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO:
            raise KeyboardInterrupt

    def _stop(self) -> NoReturn:
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """In this block a signal waits for the end of the step. After it, the phase is saved as finished."""
        checkpoint = self.checkpoint
        checkpoint.running, self._training = name, True
        yield
        checkpoint.running, checkpoint.splits = None, []
        kept = {*checkpoint.history, SEEN}
        checkpoint.states = {owner: state for owner, state in checkpoint.states.items() if owner in kept}
        self._save()
        self._training = False
        if signals := max(self.ranks.gather(self._signal)):
            self._signal = signals
            self._stop()

    def restore(self, model: nn.Module, optimizer: nn.Adam) -> Split | None:
        """Put the running phase back as it was saved, and return the split that it ran with, if that still holds."""
        model.load_state_dict(self.checkpoint.states["model"])
        optimizer.load_state_dict(self.checkpoint.states["optimizer"])
        return self.checkpoint.splits[self.ranks.rank] if len(self.checkpoint.splits) == self.ranks.size else None

    def after_step(self, model: nn.Module, step: nn.TrainStep) -> None:
        due = time.monotonic() - self._saved_at >= self.checkpoint.checkpoint_every
        signals, dues, splits = zip(*self.ranks.gather((self._signal, due and self.folder is not None, step.split)))
        if any(signals) or dues[0]:
            self.checkpoint.splits = list(splits)
            self.checkpoint.states |= {"model": model.state_dict(), "optimizer": step.optimizer.state_dict()}
            self._save()
        if any(signals):
            self._signal = max(signals)
            log.info("Saved a checkpoint at step %d of %s.", step.optimizer.steps, self.checkpoint.running)
            self._stop()

    def _save(self) -> None:
        self.ranks.on_first(self._write)
        self._saved_at = time.monotonic()

    def _write(self) -> None:
        if self.folder is None:
            return
        path = self.folder / CHECKPOINT_FILE
        make_folder(self.folder)
        remove_partials(path)
        try:
            self.checkpoint.save(path)
        except MinqatError as error:
            mend = " The last checkpoint is intact: mend that, and go on with --resume." * path.exists()
            raise MinqatError(f"{error}{mend}") from None
