"""The integer kernels give the same bits with each set of instructions, and compile for CPUs that are not here.

`benchmarks/arm.sh` runs them on 64-bit Arm, under QEMU.
"""

import os
import subprocess
import sys

import pytest

from minqat.kernels.cpu import amx
from minqat.kernels.cpu.instructions import AVX2, AVX512, FEATURES, VNNI
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow
HERE = "tests/kernels/cpu"
PRODUCTS = "test_integer.py and (convolutions or largest or shift or int_linear or int_table)"
# Each adds to the one before, except that only some CPUs have the third.
SETS = {
    "AVX2": "+avx,+avx2,+fma",
    "AVX-VNNI": "+avx,+avx2,+fma,+avxvnni",
    "AVX-512": "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl",
    "AVX-512 VNNI": "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni",
    "AMX": "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni,+amx-tile,+amx-int8",
}


def run(arguments, cache, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | environment
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-3000:]
    return result.stdout


def test_with_no_vector_instructions_of_their_own(tmp_path):
    run(["-m", "pytest", f"{HERE}/test_integer.py"], tmp_path, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


@pytest.mark.skipif(not AVX2, reason="the newer instructions are emulated on AVX2")
@pytest.mark.parametrize("name", SETS)
def test_each_x86_set(name, tmp_path):
    """For real, with the newer ones hidden, if this CPU has it. The default suite has tested its newest."""
    newest = "AMX" if amx.is_granted() else ["AVX2", "AVX-VNNI", "AVX-512", "AVX-512 VNNI"][2 * AVX512 + VNNI]
    if name == newest:
        pytest.skip("it is this CPU's own")
    # One run for each width of register takes every op. The others take those that have instructions of their own.
    wanted = "test_integer.py or (test_training.py and convolutions)" if name in ("AVX2", "AVX-512 VNNI") else PRODUCTS
    if name != "AMX" and set(SETS[name].split(",")) <= FEATURES:
        run(["-m", "pytest", HERE, "-k", wanted], tmp_path, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=SETS[name])
    else:
        run(["-m", "tests.support.pretend_cpu", SETS[name], HERE, "-k", wanted], tmp_path)


_COMPILING = """
from minqat.kernels.cpu import amx, indexed, instructions
from minqat.kernels.cpu.integer import conv, elementwise

kernels = [indexed.define_product(kind, indexed.PANEL_VECTORS, False).compiled() for kind in ("quads", "short_pairs")]
kernels += [conv._finish_short.compiled("u1"), conv._finish.compiled("i2"), elementwise._look_up.compiled("u1", "u1")]
kernels += [amx.define_product(2).compiled()] if "+amx-int8" in instructions.FEATURES else []
for kernel in kernels:
    print(kernel._library.get_asm_str())
"""


@pytest.mark.skipif(not AVX2, reason="it compiles for x86")
@pytest.mark.parametrize(
    ("name", "cpu", "wanted"),
    [
        ("AVX-VNNI", "alderlake", "{vex}\tvpdpbusd|vpdpwssd|vpmuldq"),
        ("AVX-512", "skylake-avx512", "vpmaddubsw|vpmulhuw|vpmuldq"),
        ("AMX", "sapphirerapids", "vpdpbusd|vpdpwssd|ldtilecfg|tdpbusd\t%tmm7, %tmm5, %tmm3"),
    ],
)
def test_the_real_instructions_compile(name, cpu, wanted, tmp_path):
    assembly = run(["-c", _COMPILING], tmp_path, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=SETS[name])
    assert not [instruction for instruction in wanted.split("|") if instruction not in assembly]
