"""Checkpoints: a run that is stopped, killed or short of disk goes on to the bits of one that never was."""

import json
import logging
import re
import resource
import shutil
import signal
import time

import numpy as np
import pytest

import minqat as mq
from minqat.forecast.saved import CHECKPOINT_FILE, MAX_HEADER_BYTES, Checkpoint
from minqat.io import safetensors
from minqat.io.files import write_bytes
from minqat.io.safetensors import checked_bytes, load_tensors
from minqat.runtime.schedule import Schedule
from tests.support.runs import TINY, command, finish, launch, outcome, stop, write_table

EVERY_PHASE = TINY | {"bits": "w8a8,w3a8", "float_control": True}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "load.csv")


@pytest.fixture(scope="module")
def finished(table, tmp_path_factory):
    mq.forecast.train(table, out=(folder := tmp_path_factory.mktemp("finished")), **TINY)
    return folder


@pytest.fixture(scope="module")
def _stopped(table, tmp_path_factory):
    stop(table, (folder := tmp_path_factory.mktemp("stopped")), "float", 2, **TINY)
    return folder


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A run that was stopped after two steps."""
    return shutil.copytree(_stopped, tmp_path / "stopped")


@pytest.mark.slow
def test_a_run_stopped_in_every_phase_ends_with_the_same_bits_and_repeats_no_step(table, tmp_path):
    mq.forecast.train(table, out=tmp_path / "straight", **EVERY_PHASE)
    handlers, out = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], tmp_path / "stopped"
    taken = stop(table, out, "float", 1, **EVERY_PHASE)
    taken += stop(table, out, "float", 4, signal.SIGTERM, resume=True, **EVERY_PHASE)
    for phase, step in (("float control", 2), ("calibrate w8a8", 0), ("QAT w8a8", 1), ("QAT w3a8", 2)):
        taken += stop(None, out, phase, step, resume=True)
    mq.forecast.train(out=out, resume=True)
    assert outcome(out) == outcome(tmp_path / "straight")
    assert len(taken) == len(set(taken)) == 4 + 3 + 3 + 2
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"observer": "percentile"}, {"bits": "w2a4", "learned": True, "distillation": 0.5}]
)
def test_histograms_learned_grids_and_a_teacher_resume_to_the_same_bits(table, tmp_path, options):
    mq.forecast.train(table, out=tmp_path / "straight", **TINY | options)
    stop(table, tmp_path / "stopped", f"QAT {options.get('bits', 'w8a8')}", 1, **TINY | options)
    mq.forecast.train(out=tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_a_run_from_another_resumes_without_it(finished, tmp_path):
    source, options = shutil.copytree(finished, tmp_path / "source"), {"bits": "w4a8", "seed": 3, "device": "numpy"}
    mq.forecast.train(out=tmp_path / "straight", from_run=source, **options)
    stop(None, tmp_path / "stopped", "QAT w4a8", 1, from_run=source, **options)
    shutil.rmtree(source)
    mq.forecast.train(out=tmp_path / "stopped", from_run=source, resume=True, **options)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_resume_keeps_the_micro_batches_that_a_failed_allocation_led_to(table, tmp_path, monkeypatch):
    def scarce(self, layout, *arguments):
        if len(layout.graph.inputs[0]) > 1 and any(node.op.updates for node in layout.graph.nodes):
            raise MemoryError
        bind(self, layout, *arguments)

    bind, options = Schedule.__init__, TINY | {"qat_steps": 0}
    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "__init__", scarce)
        mq.forecast.train(table, out=tmp_path / "straight", **options)
        stop(table, tmp_path / "stopped", "float", 1, **options)
    assert Checkpoint.load(tmp_path / "stopped").splits == [(1, 1)]
    mq.forecast.train(out=tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "straight")


def test_resuming_a_finished_run_trains_no_more(finished, tmp_path):
    out, phases = shutil.copytree(finished, tmp_path / "run"), set()
    mq.forecast.train(out=out, resume=True, progress=lambda phase, *_: phases.add(phase))
    assert phases == {"calibrate w8a8"} and outcome(out) == outcome(finished)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden": 8},
        {"seed": 1},
        {"qat_lr": 0.5},
        {"steps": 5, "batch": 2},
        {"bits": "w8a8,w4a8"},
        {"float_control": True},
        {"from_run": "elsewhere"},
        {"known": "kind"},
        {"target": "kind"},
        {"missing": "0"},
    ],
    ids=" ".join,
)
def test_changed_settings_are_refused_by_name(stopped, change):
    before = (stopped / CHECKPOINT_FILE).read_bytes()
    with pytest.raises(mq.MinqatError, match="--resume cannot change") as refusal:
        mq.forecast.train(out=stopped, resume=True, **change)
    assert set(re.findall(r"(\w+) = ", str(refusal.value))) == set(change)
    assert (stopped / CHECKPOINT_FILE).read_bytes() == before


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda rows: [*rows[:-1], "99," + rows[-1].split(",")[1]], "in column 'load'\\."),
        (lambda rows: [*rows[:-1], rows[-1].split(",")[0] + ",c"], "in column 'kind'\\."),
        (lambda rows: rows[:-1], "in its series or times"),
    ],
)
def test_changed_data_is_refused_by_name(tmp_path, edit, named):
    table = write_table(tmp_path / "load.csv")
    stop(table, tmp_path / "run", "float", 1, **TINY, known="kind")
    table.write_text("\n".join(edit(table.read_text().splitlines())))
    with pytest.raises(mq.MinqatError, match=f"table has changed .*{named}"):
        mq.forecast.train(out=tmp_path / "run", resume=True)


def test_a_table_that_was_moved_and_saved_again_is_the_same(table, stopped, finished, tmp_path):
    (moved := tmp_path / "moved.tsv").write_text(table.read_text().replace(",", "\t"))
    mq.forecast.train(moved, out=stopped, resume=True)
    assert outcome(stopped) == outcome(finished)


def test_resume_may_change_the_machine_and_says_so(stopped, caplog):
    with caplog.at_level(logging.INFO, "minqat"):
        stop(None, stopped, "float", 3, resume=True, max_memory="1GB")
    assert "Resuming after step 2 of float" in caplog.text and "another max_memory" in caplog.text
    assert Checkpoint.load(stopped).machines[0].max_memory == 10**9


def test_a_run_is_replaced_only_with_force(table, stopped, finished):
    with pytest.raises(mq.MinqatError, match=r"already holds a run.*--resume.*--force"):
        mq.forecast.train(table, out=stopped, **TINY)
    with pytest.raises(mq.MinqatError, match="cannot go with --force"):
        mq.forecast.train(table, out=stopped, resume=True, force=True, **TINY)
    shutil.copy(finished / "model.safetensors", stopped)
    (stopped / CHECKPOINT_FILE).unlink()
    with pytest.raises(mq.MinqatError, match="already holds a run"):
        mq.forecast.train(table, out=stopped, resume=True, **TINY)
    assert stop(table, stopped, "float", 1, force=True, **TINY) == [("float", 1)]
    assert (stopped / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


def test_resume_with_no_checkpoint_starts_the_run_if_it_can(table, tmp_path):
    with pytest.raises(mq.MinqatError, match="holds no checkpoint"):
        mq.forecast.train(out=tmp_path, resume=True)
    assert stop(table, tmp_path, "float", 1, resume=True, **TINY) == [("float", 1)]


@pytest.mark.parametrize(("every", "saved"), [(0, [None, 1, 2, 3]), (3600, [None] * 4)])
def test_checkpoints_are_written_at_intervals(table, tmp_path, every, saved):
    seen = []

    def progress(phase, done, steps, status):
        if phase != "float":
            raise KeyboardInterrupt
        if done:
            exists = (tmp_path / CHECKPOINT_FILE).exists()
            seen.append(len(Checkpoint.load(tmp_path).history["float"].losses) if exists else None)

    with pytest.raises(KeyboardInterrupt):
        mq.forecast.train(table, out=tmp_path, checkpoint_every=every, progress=progress, **TINY)
    assert seen == saved and Checkpoint.load(tmp_path).running is None


def test_a_write_that_finds_no_room_leaves_the_last_checkpoint(stopped, finished):
    before = (stopped / CHECKPOINT_FILE).read_bytes()
    room = (len(before) // 2,) * 2
    limited = launch(
        command(out=stopped, resume=True, checkpoint_every=0),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, room),
    )
    errors = finish(limited, status=2)[1]
    assert "Cannot write" in errors and "intact" in errors and "Traceback" not in errors
    assert [(path.name, path.read_bytes()) for path in stopped.iterdir()] == [(CHECKPOINT_FILE, before)]
    (stopped / f".{CHECKPOINT_FILE}.0badf00d.partial").write_bytes(before[:99])  # as a kill in mid-write leaves
    mq.forecast.train(out=stopped, resume=True)
    assert outcome(stopped) == outcome(finished) and not list(stopped.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_saves_and_stops_on_a_signal(table, tmp_path, number):
    process = launch(
        command(table, out=tmp_path, checkpoint_every=0.05, **TINY | {"steps": 10**6}),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    )
    while not (tmp_path / CHECKPOINT_FILE).exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    errors = finish(process, status=128 + number)[1]
    steps = len(Checkpoint.load(tmp_path).history["float"].losses)
    assert f"checkpoint at step {steps} of float" in errors and "--resume" in errors and "Traceback" not in errors


def test_version_2_of_the_format(stopped):
    tensors, header = load_tensors(stopped / CHECKPOINT_FILE)
    assert (header.pop("format"), header.pop("version")) == ("minqat checkpoint", 2)
    assert {name.partition("/")[0] for name in tensors} == {"float", "model", "optimizer", "average", "losses"}
    assert " ".join(header) == (
        "data columns clock encoding settings history split refit_encoding bits float_control from_run digests "
        "checkpoint_every machines running splits checksum"
    )
    assert " ".join(header["history"]["float"]) == "validation kept_step ms_per_step failure"


def test_a_checkpoint_loads_while_it_is_being_replaced(stopped, finished, monkeypatch):
    def then_replaced(path, *arguments):
        write_bytes(path, (finished / CHECKPOINT_FILE).read_bytes())
        require_format(path, *arguments)

    running, require_format = Checkpoint.load(stopped).running, safetensors.require_format
    monkeypatch.setattr(safetensors, "require_format", then_replaced)
    assert Checkpoint.load(stopped).running == running is not None
    assert Checkpoint.load(stopped).running is None


def rewritten(path, **changes):
    tensors, header = load_tensors(path)
    header |= {name: header[name] | new if isinstance(new, dict) else new for name, new in changes.items()}
    path.write_bytes(checked_bytes(tensors, header))


def with_huge_header(path):
    with path.open("wb") as file:
        file.write((MAX_HEADER_BYTES + 1).to_bytes(8, "little"))
        file.truncate(MAX_HEADER_BYTES + 99)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "not a whole"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7f"), "checksum"),
        (lambda path: rewritten(path, version=3), "version 3.*Upgrade"),
        (lambda path: rewritten(path, settings={"hidden": 10**6}), "hidden is 1,000,000, and the limit"),
        (lambda path: rewritten(path, settings={"hidden": 8}), "has shape"),
        (lambda path: rewritten(path, running="QAT w8a8"), "no tensors for QAT"),
        (lambda path: rewritten(path, splits=[[0, 1]]), "micro_batch must be"),
        (lambda path: rewritten(path, bits=7), "is damaged"),
        (lambda path: rewritten(path, machines=[]), "is damaged"),
        (with_huge_header, "header has 67,108,865 bytes, and the limit"),
    ],
)
def test_a_damaged_checkpoint_is_refused(stopped, damage, message):
    damage(stopped / CHECKPOINT_FILE)
    with pytest.raises(mq.MinqatError, match=message):
        mq.forecast.train(out=stopped, resume=True)


@pytest.mark.parametrize(("rate", "phase"), [("lr", "float"), ("qat_lr", "QAT w8a8")])
def test_a_run_that_diverges_names_the_fault_and_keeps_its_last_good_model(table, finished, tmp_path, rate, phase):
    out = shutil.copytree(finished, tmp_path / "run")
    fault = r"(the result of|a weight of|The tensor at) [\w.]+"
    with pytest.raises(mq.MinqatError, match=rf"in step 2 of {phase}\..* {fault}.*last-good"):
        mq.forecast.train(table, out=out, force=True, **TINY | {rate: 3e38})
    assert (out / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()
    assert np.isfinite(mq.forecast.predict(out / "last-good", table, device="numpy")["q0.5"]).all()
    if phase != "float":
        kept, expected = (json.loads((each / "metrics.json").read_text()) for each in (out / "last-good", finished))
        assert kept["q_risk"]["qat"] == expected["q_risk"]["ptq"]


@pytest.mark.slow
def test_20_kills_at_random_moments_lose_nothing(table, tmp_path):
    """A checkpoint is written after every step, so many of the kills fall in the middle of a write."""
    options = EVERY_PHASE | {"device": "cpu", "threads": 2, "known": "kind", "batch": 32, "hidden": 16, "lookback": 48}
    options |= {"steps": 40, "qat_steps": 20, "checkpoint_every": 0, "resume": True}
    finish(launch(command(table, out=tmp_path / "straight", **options)))
    rng, out, saved, phases = np.random.default_rng(0), tmp_path / "killed", [0], set()

    def steps_saved():
        exists = (out / CHECKPOINT_FILE).exists()
        return sum(len(each.losses) for each in Checkpoint.load(out).history.values()) if exists else 0

    moments = sorted(rng.integers(0, 100, 20))  # in steps. Each kill comes a random while after its step is saved
    while len(saved) <= 20:
        process, seen = launch(command(table, out=out, **options)), saved[-1]
        while seen < moments[len(saved) - 1] and process.poll() is None:
            time.sleep(0.03)
            seen = steps_saved()
        time.sleep(rng.uniform(0, 0.1 if seen > saved[-1] else 1.5))
        process.kill()
        errors = finish(process, status=None)[1]
        assert process.returncode in (0, -signal.SIGKILL), errors  # it may have finished first, which is no kill
        assert steps_saved() >= seen
        saved += [steps_saved()] if process.returncode else []
        phases |= {Checkpoint.load(out).running} if saved[-1] else set()
    finish(launch(command(table, out=out, **options)))
    print(f"Steps saved after each kill: {saved[1:]}, in {phases}")
    assert len(phases - {None}) >= 2
    assert outcome(out) == outcome(tmp_path / "straight") and not list(out.rglob(".*"))
