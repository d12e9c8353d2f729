"""Describe all that a program can rely on: names, parameters, flags, JSON keys and the generated C interface.

A release freezes its description once, from its own commit, and no script ever writes that file again:

    python -m tests.release.interface tests/fixtures/release_X.Y/interface.json
"""

import contextlib
import dataclasses
import inspect
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import typer.main
from safetensors.numpy import save_file

import minqat as mq
from minqat import cli
from minqat.forecast.settings import Settings
from minqat.forecast.tables.columns import Columns
from tests.support.commands import printed_by
from tests.support.paths import FIXTURES, ROOT

REFERENCE = runpy.run_path(str(ROOT / "docs" / "reference.py"))
X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
# Only minqat builds these, so their constructors are not public.
RESULTS = {"DynamicModel", "IntegerModel", "MinqatError", "Module", "Prepared", "QuantizedTensor", "Statistics"}
RESULTS |= {"Dialect", "Dump", "DumpVerdict", "Run", "Verdict", "Worked"}


def parameters(function):
    """[name, kind, default] for each, where a default is its repr or None."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def instances(folder):
    """An object of each class that has public attributes, and of each kind of result."""
    layer = mq.nn.Linear(32, 2).to("numpy")
    prepared, observer = mq.prepare(layer, X), mq.observers.MinMax().calibrate(X)
    mq.calibrate(prepared, X)
    model, plan, dialect = mq.convert(prepared), mq.Plan(layer), mq.oracle.dialect("quantize")
    plan(X)
    dump = mq.oracle.dump(model)
    return {
        "Adam": mq.nn.Adam(layer.parameters()),
        "Comparison": mq.Comparison(1, 2, 3),
        "Device": layer.device,
        "Dialect": dialect,
        "Dump": dump,
        "DumpVerdict": dump.compare(dump.tensors),
        "DynamicModel": mq.quantize_dynamic(layer, X, device="numpy"),
        "FakeQuantize": mq.FakeQuantize(1.0),
        "IntegerModel": model,
        "Module": layer,
        "Observer": observer,
        "Plan": plan,
        "Prepared": prepared,
        "QuantizedTensor": mq.quantize(X),
        "Ranges": observer.ranges(),
        "Run": mq.forecast.Run(model, {}, {}),
        "SGD": mq.nn.SGD(layer.parameters()),
        "Statistics": observer.statistics,
        "TFT": mq.forecast.TFT(2, 1, hidden=4),
        "Tensor": layer.weight,
        "TrainStep": mq.nn.TrainStep(layer, mq.nn.SGD(layer.parameters())),
        "Verdict": mq.oracle.check(dialect, "quantize"),
        "Worked": dialect.exact(0.5, 1.0, 0, -8, 7),
        "IntegerModel.inputs": model.inputs[0],
        "Plan.split": plan.split,
        "can_quantize": mq.can_quantize(X),
        "to_c": mq.export.to_c(model, folder / "instance"),
    }


def python_interface(folder):
    """The parameters of each public name, or None for one that is not called."""
    found = {}
    for title, module in REFERENCE["MODULES"].items():
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{title}.{name}"] = parameters(thing) if callable(thing) and name not in RESULTS else None
    for name, thing in instances(folder).items():
        fields = getattr(thing, "_fields", ())
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else fields
        for member in (*REFERENCE["MEMBERS"].get(name, "").split(), *fields):
            value = getattr(thing, member)
            found[f"{name}.{member}"] = parameters(value) if inspect.isroutine(value) else None
    # How `train` chooses what it is not told may improve, so only its options' names are kept.
    options = [name for kind in (Columns, Settings) for name, _, _ in parameters(kind)]
    found["mq.forecast.train(**options)"] = [[name, "KEYWORD_ONLY", "..."] for name in options]
    return found


def flags():
    """For each command: its arguments in order, and the kind of each spelling of each option."""
    root, found = typer.main.get_command(cli.app), {}
    for name, command in {"": root, **root.commands}.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        found[name] = {
            "arguments": [[each.name, each.required] for each in command.params if each not in options],
            "options": {
                spelling: {"switch": each.is_flag, "repeats": each.multiple, "required": each.required}
                for each in options
                for spelling in (*each.opts, *each.secondary_opts)
            },
        }
    return found


def key_paths(value, path=""):
    """Such as "layers[].grid.scale[]: number". The keys under `kept_wider` are the model's, and not the interface's."""
    if isinstance(value, dict):
        inside = {} if re.search(r"kept_wider\.\w+$", path) else value
        return {f"{path}: object"}.union(*[key_paths(each, f"{path}.{key}") for key, each in inside.items()])
    if isinstance(value, list):
        return {f"{path}: list"}.union(*[key_paths(each, f"{path}[]") for each in value])
    kind = {bool: "boolean", int: "number", float: "number", str: "string"}.get(type(value))
    return {path} | ({f"{path}: {kind}"} if kind else set())


def json_keys(folder):
    """What each command prints under --json."""
    rows = [f"{step * 37 % 11 + step % 4 * 5},{'ab'[step % 2]}" for step in range(120)]
    (folder / "table.csv").write_text("\n".join(["load,kind", *rows]))
    save_file({"weight": X, "bias": X[0]}, folder / "weights.safetensors")
    cases = mq.oracle.vectors("quantize")
    save_file(cases | {"out": cases["expected"]}, folder / "right.safetensors")
    save_file(cases | {"out": np.maximum(cases["expected"], -3)}, folder / "wrong.safetensors")
    model = FIXTURES / "release_0.1" / "run" / "model.safetensors"
    codes = mq.oracle.dump(model).tensors
    save_file({name: np.ascontiguousarray(each // 2) for name, each in codes.items()}, folder / "theirs.safetensors")
    (folder / "model.safetensors").write_bytes(model.read_bytes())
    sizes = "--lookback 6 --horizon 2 --hidden 4 --heads 2 --batch 4 --steps 2 --qat-steps 2 --device numpy"
    commands = {
        f"train table.csv --target load --observed kind {sizes} --bits w8a8,w4a4 --float-control --no-report -o run": 0,
        "evaluate run table.csv --device numpy": 0,
        "inspect run --data table.csv": 0,
        "inspect weights.safetensors": 0,
        "export run --format c -o c": 0,
        "export run --format onnx -o model.onnx": 0,
        "quantize weights.safetensors --format int4 -o small.safetensors": 0,
        "vectors quantize -o cases.safetensors": 0,
        "vectors model --model model.safetensors -o dump.safetensors": 0,
        "check right.safetensors": 0,
        "check wrong.safetensors --dialect onnx": 1,
        "check theirs.safetensors --against dump.safetensors": 1,
    }
    with contextlib.chdir(folder):
        found = {
            command: sorted(key_paths(json.loads(printed_by(*command.split(), "--json", status=status))))
            for command, status in commands.items()
        }
        printed_by("predict", "model.safetensors", "table.csv", "--device", "numpy", "-o", "forecast.csv")
        return found | {"predict's columns": Path("forecast.csv").read_text().splitlines()[0].split(",")}


def c_declarations(header):
    """Macros, structs and prototypes, without comments. The workspace's members and size are the export's own."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    code = re.sub(r"(_WORKSPACE_BYTES) \d+|\{[^{}]*\}( \w+_workspace;)", r"\1\2", code)
    found = re.findall(r"^#define .*|^typedef struct (?:\{[^}]*\})? \w+;|^\w+ \w+\([^;]*\);", code, re.MULTILINE)
    return [" ".join(each.split()) for each in found]


def c_interface(folder):
    found = {}
    for model in ("format_1/model", "release_0.1/run/model", "release_0.1/layers/model"):
        written = mq.export.to_c(mq.load(FIXTURES / f"{model}.safetensors", "numpy"), folder / model, name="net")
        found[model] = [file.name for file in written.files if not file.name.startswith("minqat_")]
        found[model] += c_declarations((folder / model / "net.h").read_text())
    return found


def describe(folder):
    return {"python": python_interface(folder), "flags": flags(), "json": json_keys(folder), "c": c_interface(folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Path(sys.argv[1]).open("x") as record:
        json.dump(describe(Path(scratch)), record, indent=1)
