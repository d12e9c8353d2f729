"""The faults of benchmarks/planted_faults.py still fit the source. Running that script says whether they are caught."""

import runpy

from tests.support.paths import ROOT

FAULTS = runpy.run_path(str(ROOT / "benchmarks" / "fault_list.py"))["FAULTS"]


def test_each_edit_has_exactly_one_place_and_leaves_valid_python():
    for fault in FAULTS:
        sources = {edit.file: (ROOT / "minqat" / edit.file).read_text("utf-8") for edit in fault.edits}
        for file, old, new in fault.edits:
            assert sources[file].count(old) == 1, f"Update {fault.name} in benchmarks/fault_list.py to follow {file}."
            sources[file] = sources[file].replace(old, new)
        for file, source in sources.items():
            compile(source, f"{file} with {fault.name}", "exec")


def test_the_nearest_tests_exist():
    paths = {word for fault in FAULTS for word in fault.nearest_tests.split() if word.startswith("tests/")}
    assert [path for path in paths if not (ROOT / path).exists()] == []
