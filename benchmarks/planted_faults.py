"""Can the default test suite fail? Plant each fault of `fault_list.py` in a copy of the tree, and run the tests.

    python benchmarks/planted_faults.py [--together] [name ...]

A fault meets its nearest tests first, and the whole default suite only if it passes those.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fault_list import FAULTS, Fault

ROOT = Path(__file__).resolve().parents[1]
# These read the source or the docs as text, so they can notice an edit without knowing that it is wrong.
NOT_ABOUT_BEHAVIOUR = (
    "tests/test_docs.py::test_links_lead_somewhere",
    "tests/test_docs.py::test_the_generated_pages_are_current",
    "tests/test_docs.py::test_every_page_is_linked",
    "tests/test_structure.py",
    "tests/test_planted_faults.py",
)
# A wrong value, a missing refusal, or a refusal of good input. Any other exception may be a badly written fault.
WRONG_BEHAVIOUR = ("AssertionError", "Failed", "MinqatError")
# A pytest plugin. It writes down each failure's exception, which pytest's own reports give only as prose.
RECORDER = """
def pytest_exception_interact(node, call):
    error = call.excinfo.value
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    with open(node.config.rootpath / "failures.tsv", "a") as file:
        print(node.nodeid, type(error).__name__ if call.when != "collect" else "CollectionError", sep="\\t", file=file)
"""


class Failure(NamedTuple):
    test: str
    exception: str


class TreeCopy:
    def __init__(self, folder: Path) -> None:
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
        self.folder = folder
        self._originals = {name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()}
        self._originals["failure_recorder.py"] = RECORDER.encode()
        for stale in {str(path.relative_to(folder)) for path in folder.rglob("*.py")} - self._originals.keys():
            (folder / stale).unlink()

    def plant(self, faults: Sequence[Fault]) -> None:
        """Make the copy the original tree, but for these faults."""
        files = dict(self._originals)
        for fault in faults:
            for file, old, new in fault.edits:
                source = files[f"minqat/{file}"].decode()
                if source.count(old) != 1:
                    raise LookupError(f"{fault.name}: {file} has {old!r} {source.count(old)} times.")
                files[f"minqat/{file}"] = source.replace(old, new).encode()
        for name, content in files.items():
            path = self.folder / name
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                # Python's and Numba's caches go by a file's time. With one that follows from the content, they are
                # never stale, and are good again once a fault is taken out.
                os.utime(path, (10**9 + zlib.crc32(content) // 8,) * 2)

    def failures(self, faults: Sequence[Fault], arguments: Sequence[str]) -> list[Failure]:
        self.plant(faults)
        record = self.folder / "failures.tsv"
        record.write_text("")
        ignored = [f"--deselect={tests}" for tests in NOT_ABOUT_BEHAVIOUR]
        command = [sys.executable, "-m", "pytest", "-p", "failure_recorder", "--tb=no", *ignored, *arguments]
        environment = os.environ | {"PYTHONPATH": str(self.folder)}
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        failures = [Failure(*line.split("\t")) for line in record.read_text().splitlines()]
        if done.returncode and not failures:  # a crash, or no test was selected
            return [Failure(shlex.join(arguments), f"exit status {done.returncode}")]
        return failures


Outcome = tuple[Fault, Failure | None]


def one_at_a_time(tree: TreeCopy, faults: Sequence[Fault]) -> Iterator[Outcome]:
    for fault in faults:
        yield fault, next(iter(tree.failures([fault], ["-x"])), None)


def by_halves(tree: TreeCopy, faults: Sequence[Fault], tests: Sequence[str] = ()) -> Iterator[Outcome]:
    """Plant them all, and try each half on only the tests that failed. It is quick, but one fault may mask another."""
    try:
        failures = tree.failures(faults, tests) if faults else []
    except LookupError:  # two of them edit the same text
        failures = None
    if failures is not None and (len(faults) == 1 or not failures):
        failures.sort(key=lambda failure: failure.exception not in WRONG_BEHAVIOUR)
        yield from ((fault, next(iter(failures), None)) for fault in faults)
        return
    failing = [failure.test for failure in failures] if failures else tests
    yield from by_halves(tree, faults[: len(faults) // 2], failing)
    yield from by_halves(tree, faults[len(faults) // 2 :], failing)


def require_passing(tree: TreeCopy, tests: Sequence[str]) -> None:
    """A test that fails anyway would seem to catch every fault."""
    if failures := tree.failures([], ["-x", *tests]):
        sys.exit(f"{failures[0].test} fails with no fault planted.")


def outcomes(tree: TreeCopy, faults: Sequence[Fault], together: bool) -> Iterator[Outcome]:
    files = {word for fault in faults for word in shlex.split(fault.nearest_tests) if word.startswith("tests/")}
    require_passing(tree, sorted(files))
    passed_nearest = []
    for fault in faults:
        if failures := tree.failures([fault], ["-x", *shlex.split(fault.nearest_tests)]):
            yield fault, failures[0]
        else:
            passed_nearest.append(fault)
    for fault, failure in (by_halves if together else one_at_a_time)(tree, passed_nearest):
        if failure and failure.exception in WRONG_BEHAVIOUR:
            require_passing(tree, [failure.test])
        yield fault, failure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the faults to plant, by default all")
    parser.add_argument("--together", action="store_true", help="run the whole suite once, on all that need it")
    parser.add_argument("--keep", type=Path, help="a folder for the copy, which keeps its kernels for the next run")
    options = parser.parse_args()
    if unknown := set(options.names) - {fault.name for fault in FAULTS}:
        parser.error(f"There is no fault named {', '.join(sorted(unknown))}.")
    faults = [fault for fault in FAULTS if fault.name in options.names or not options.names]

    began, verdicts = time.monotonic(), Counter[str]()
    with tempfile.TemporaryDirectory() as temporary:
        tree = TreeCopy((options.keep or Path(temporary)).resolve() / "planted-faults")
        for fault, failure in outcomes(tree, faults, options.together):
            verdict = "survived" if failure is None else "caught" if failure.exception in WRONG_BEHAVIOUR else "unclear"
            verdicts[verdict] += 1
            evidence = f"{failure.test} ({failure.exception})" if failure else ""
            print(f"{verdict:9}{fault.package:9}{fault.name:38}{evidence}", flush=True)
    print(
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()), f"in {time.monotonic() - began:.0f} s"
    )
    sys.exit(verdicts["caught"] != len(faults))


if __name__ == "__main__":
    main()
