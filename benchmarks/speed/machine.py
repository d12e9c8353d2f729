"""What this CPU is, and the most that one of its cores can multiply."""

import functools
import os
import platform
import re
import timeit
from pathlib import Path

import numpy as np

from minqat.kernels.cpu import amx, indexed, instructions
from minqat.kernels.cpu.program import Program


def cpu_name():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.processor() or platform.machine()} with {os.cpu_count()} threads"


def described():
    sets = {name: getattr(instructions, name) for name in ("AVX2", "AVX512", "VNNI", "ARM_DOT")} | {
        "AMX": amx.is_granted()
    }
    return f"{cpu_name()} ({instructions.CPU_NAME}: {', '.join(name for name in sets if sets[name])})"


@functools.cache
def peak(kind):
    """Products a second of the innermost loop, for "floats" or "bytes", with all its operands in the first cache."""
    kernel, values = indexed.define_product("floats", indexed.PANEL_VECTORS, False), 1
    if kind == "bytes":
        kind, values = ("quads", 4) if instructions.HAS_QUADS else ("pairs", 2)
        kernel = indexed.define_product(kind, indexed.PANEL_VECTORS, False)
        kernel, values = (amx.define_product(2), amx.DEPTH) if amx.is_granted() else (kernel, values)
    program, rows, columns, step = Program(), 96, 16 * indexed.PANEL_VECTORS, max(4, values)
    a, b, initial, c = (program.scratch(1 << 15, np.uint8) for _ in range(4))
    a[:], b[:], initial[:], depth = 0, 0, 0, 512 // step
    for _ in range(20):
        program.add(kernel, a, np.arange(rows) * 64, rows, np.arange(depth) * step, depth, b, initial, c)
    return 20 * rows * columns * depth * values / min(timeit.repeat(program.link(), number=1, repeat=3000))


def share(products, milliseconds, kind):
    return f"{1000 * products / milliseconds / peak(kind):.0%} of {peak(kind) / 1e9:.0f} G/s"
