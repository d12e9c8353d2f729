"""ONNX's own node test cases, for every op that minqat lists.

    python -m benchmarks.importing.node_cases [-v]

A case gives even weights and axes as inputs. If it is refused as it is, all its inputs but the first become constants,
as they are in a model. Every case is also run on constants alone, which tests the folding of its op. Quantized inputs
and outputs are compared as the real values that they stand for.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import minqat as mq
from minqat.importers import read_model, supported_ops

VERDICTS = "passed", "passed on constants only", "off by under 1e-7", "refused", "wrong"


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def cases():
    listed = {op.name for op in supported_ops() if op.format == "ONNX"}
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    return [case for case in found if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in listed]


def outcome(case, path, constant_from):
    model, (inputs, wanted) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    if any(each is None or isinstance(each, list) for each in (*inputs, *wanted)):
        return "refused", "It takes or gives a sequence."
    inputs, wanted = list(map(as_array, inputs)), list(map(as_array, wanted))
    for port, values in list(zip(model.graph.input, inputs))[constant_from:]:
        model.graph.initializer.append(numpy_helper.from_array(values, port.name))
    if not constant_from:  # a model needs an input
        model.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, ()))
        inputs = [np.zeros((), np.float32)]
    onnx.save(model, path)
    try:
        imported, grids = mq.import_model(path), read_model(path).quantization

        def real(names, arrays):
            return [grids[name].dequantize(x) if name in grids else x for name, x in zip(names, arrays)]

        results = imported(*real(imported.input_names, inputs))
    except mq.MinqatError as error:
        return "refused", str(error).partition(".onnx: ")[2] or str(error)
    verdict = "passed"
    for ours, theirs in zip(results if isinstance(results, tuple) else [results], real(imported.output_names, wanted)):
        if ours.shape != theirs.shape:
            return "wrong", f"{ours.shape} for {theirs.shape}"
        rtol = max(case.rtol, 2**-6 * (theirs.dtype.name == "bfloat16"))  # as ONNX's own runner has it
        if not np.allclose(ours.numpy(), np.float64(theirs), rtol, case.atol, equal_nan=True):
            verdict = VERDICTS[2]
            if not np.allclose(ours.numpy(), np.float64(theirs), rtol, 1e-7, equal_nan=True):
                return "wrong", "Its values differ."
    return verdict, ""


def verdicts():
    """(case, verdict, reason) for each."""
    with tempfile.TemporaryDirectory() as folder:
        for case in cases():
            verdict, reason = outcome(case, Path(folder, "case.onnx"), len(case.model.graph.input))
            if verdict == "refused":
                verdict, reason = outcome(case, Path(folder, "case.onnx"), 1)
            folded, why = outcome(case, Path(folder, "case.onnx"), 0)
            if folded == "wrong" or (folded, verdict) == ("passed", "refused"):
                verdict, reason = "wrong" if folded == "wrong" else VERDICTS[1], why
            yield case, verdict, reason


def main():
    logging.disable(logging.WARNING)
    counts = defaultdict(Counter)
    for case, verdict, reason in verdicts():
        counts[case.model.graph.node[0].op_type][verdict] += 1
        if verdict in (VERDICTS[2], "wrong") or (reason and "-v" in sys.argv):
            print(verdict, case.name, " ".join(reason.split()), file=sys.stderr)
    print(f"| Op | {' | '.join(VERDICTS)} |\n|---|--:|--:|--:|--:|--:|")
    for op, count in [*sorted(counts.items()), (f"All {len(counts)}", sum(counts.values(), Counter()))]:
        print(f"| {op} | {' | '.join(str(count[verdict]) for verdict in VERDICTS)} |")


if __name__ == "__main__":
    main()
