"""Everything that needs a real GPU: python -m benchmarks.gpu [PART ...]

The checks are `tests` (tests/kernels/cuda), `sanitizer` (the kernel tests under compute-sanitizer), `reference` (the
reference task, which needs hour.csv), `memory` (running out of it) and `tensor_cores` (against the default kernels, in
bits and in time). `forecaster`, `wide_forecaster`, `cnns` and `fake_quantization` are timed against PyTorch on the same
card, and `speed` names those four. They need pytest-xdist, compute-sanitizer and PyTorch for CUDA. The
exit status is 1 if any part fails.
"""

import argparse
import functools
import importlib
import sys
import traceback
import warnings
from pathlib import Path

import minqat as mq
from benchmarks.gpu.checks import ROOT
from benchmarks.gpu.timing import machine

# By module, so that the checks run without PyTorch. A fault in a kernel fails every later call of its process, so the
# kernels that are off by default go last.
PARTS = {
    **dict.fromkeys(["tests", "sanitizer", "reference", "memory"], "checks"),
    **dict.fromkeys(["forecaster", "wide_forecaster", "cnns"], "steps"),
    **dict.fromkeys(["fake_quantization", "tensor_cores"], "kernels"),
}
SPEED = ["forecaster", "wide_forecaster", "cnns", "fake_quantization"]


def passes(name, data):
    """A part that raises stops no other."""
    try:
        part = getattr(importlib.import_module(f"benchmarks.gpu.{PARTS[name]}"), name)
        return (functools.partial(part, data) if name == "reference" else part)()
    except Exception:
        print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/hour.csv")
    arguments = parser.parse_args()
    names = [name for given in arguments.parts for name in (SPEED if given == "speed" else [given])]
    if unknown := set(names) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()!r}.")
    try:
        print(machine(), flush=True)
    except mq.MinqatError as error:
        parser.error(str(error))
    warnings.filterwarnings("ignore", module="torch")  # it warns of its own deprecations
    failed = [name for name in names if not passes(name, arguments.data)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
