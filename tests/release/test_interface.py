"""Today's interface includes that of every release. The records are frozen: mend the code, never the record."""

import json
from pathlib import Path

import pytest

from tests.release import interface
from tests.support.paths import FIXTURES

RECORDS = {path.parent.name: json.loads(path.read_text()) for path in FIXTURES.glob("*/interface.json")}
EXAMPLES = {
    f"{path.parent.name} {page}": blocks
    for path in FIXTURES.glob("*/doc_examples.json")
    for page, blocks in json.loads(path.read_text()).items()
}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
every_release = pytest.mark.parametrize("release", RECORDS)


def broken_calls(then, now):
    """The ways in which a call that fitted the parameters `then` fails, or means something else, with those `now`."""
    if then is None:
        return []
    if now is None:
        return ["it can no longer be called"]
    by_name, problems = {name: (kind, default) for name, kind, default in now}, []
    for position, (name, kind, default) in enumerate(then):
        if name not in by_name:
            problems.append(f"{name} is gone")
        elif kind in BY_POSITION and now[position : position + 1] != [[name, kind, by_name[name][1]]]:
            problems.append(f"{name} has moved")
        elif default is not None and by_name[name][1] != default:
            problems.append(f"{name} has another default")
    old = {name for name, _, _ in then}
    new = [name for name, kind, default in now if name not in old and default is None and not kind.startswith("VAR")]
    return problems + [f"{name} is new, and has no default" for name in new]


@pytest.mark.parametrize(
    ("changed", "problems"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4: None, []),
        (lambda a, b=1, c=3: None, []),
        (lambda x, b=1, *, c=3: None, ["a is gone", "x is new, and has no default"]),
        (lambda a, new=2, b=1, *, c=3: None, ["b has moved"]),
        (lambda a, *, b=1, c=3: None, ["b has moved"]),
        (lambda a, b=1, *, c=4: None, ["c has another default"]),
    ],
)
def test_a_break_is_told_from_an_addition(changed, problems):
    assert broken_calls(*map(interface.parameters, (lambda a, b=1, *, c=3: None, changed))) == problems


def test_the_first_release_has_a_record():
    assert "release_0.1" in RECORDS and any(name.startswith("release_0.1 ") for name in EXAMPLES)


@every_release
def test_python_names_and_parameters(release, tmp_path):
    then, now = RECORDS[release]["python"], interface.python_interface(tmp_path)
    assert sorted(then.keys() - now.keys()) == []
    assert {name: problems for name in then if (problems := broken_calls(then[name], now[name]))} == {}


@every_release
def test_flags(release):
    today = interface.flags()
    for command, then in RECORDS[release]["flags"].items():
        now = today[command]
        assert {spelling: now["options"].get(spelling) for spelling in then["options"]} == then["options"]
        assert not [name for name, each in now["options"].items() if each["required"] and name not in then["options"]]
        assert now["arguments"][: len(then["arguments"])] == then["arguments"]
        assert not any(required for _, required in now["arguments"][len(then["arguments"]) :])


@every_release
@pytest.mark.parametrize(("part", "describe"), [("json", interface.json_keys), ("c", interface.c_interface)])
def test_json_keys_and_c_declarations(release, part, describe, tmp_path):
    today = describe(tmp_path)
    for subject, then in RECORDS[release][part].items():
        assert [each for each in then if each not in today[subject]] == [], subject


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_of_a_released_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(EXAMPLES[page]):
        exec(compile("\n".join(block), f"{Path(page).name}, block {number + 1}", "exec"), names)
