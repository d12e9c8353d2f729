"""What this CPU offers, and its multiply-adds as LLVM instructions. With `amx`, the only place that names any.

An integer multiply-add works on *words*: lanes of 32 bits that each hold a *pair* of int16, or a *quad* of bytes. It
multiplies two words value by value, and adds all the products to an int32 sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from minqat.core.op import Array
from minqat.kernels.primitives import LANES, call_llvm, constant, mangled

_, CPU_NAME, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = set(_features.split(","))
AVX2, AVX512, ARM_DOT = "+avx2" in FEATURES, "+avx512bw" in FEATURES, "+dotprod" in FEATURES
VNNI = "+avx512vnni" in FEATURES if AVX512 else "+avxvnni" in FEATURES
HAS_QUADS = AVX2 or ARM_DOT
# Without VNNI, x86 adds a quad's products two at a time in int16, which saturates if their weights' sum passes this.
QUAD_LIMIT = 128 if AVX2 and not VNNI else None
QUAD_CODES = (-128, 127) if ARM_DOT else (0, 255)  # what the activations' bytes mean. The weights' are signed
PERMUTED = 32 * AVX2  # values that `permute` looks up at once, if this CPU can

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_REGISTER = 16 if AVX512 else 8 if AVX2 else 4  # words
_X86 = "llvm.x86.avx512.{}.512" if AVX512 else "llvm.x86.avx2.{}"


def lanes_of(builder: Any, first: Any, second: Any, numbers: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(numbers))(list(numbers)))


def _by_register(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """LLVM splits a vector into registers by itself, except for an instruction that is asked for by name."""
    starts = range(0, LANES, _REGISTER)
    parts = [emit(*[lanes_of(builder, x, x, range(at, at + _REGISTER)) for x in vectors]) for at in starts]
    while len(parts) > 1:
        parts = [lanes_of(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def _seen_as(builder: Any, item: Any, *registers: Any) -> list[Any]:
    return [builder.bitcast(x, ir.VectorType(item, _REGISTER * 32 // item.width)) for x in registers]


def _x86_pairs(builder: Any, a: Any, b: Any) -> Any:
    name = _X86.format("pmaddw.d" if AVX512 else "pmadd.wd")
    return call_llvm(builder, name, ir.VectorType(_I32, _REGISTER), *_seen_as(builder, _I16, a, b))


def _vnni(builder: Any, name: str, item: Any, a: Any, b: Any, sums: Any) -> Any:
    factors = _seen_as(builder, item if binding.llvm_version_info[0] >= 22 else _I32, a, b)
    return call_llvm(builder, f"llvm.x86.avx512.{name}.{32 * _REGISTER}", sums.type, sums, *factors)


def add_floats(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{mangled(a.type)}", a.type, a, b, sums)


def add_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    if VNNI:
        return _by_register(builder, lambda *operands: _vnni(builder, "vpdpwssd", _I16, *operands), a, b, sums)
    if AVX2:
        return builder.add(sums, _by_register(builder, lambda x, y: _x86_pairs(builder, x, y), a, b))
    sixteen = constant(a.type, 16)
    lows = [builder.ashr(builder.shl(x, sixteen), sixteen) for x in (a, b)]
    return builder.add(builder.add(sums, builder.mul(*lows)), builder.mul(*[builder.ashr(x, sixteen) for x in (a, b)]))


def add_quads(builder: Any, codes: Any, weights: Any, sums: Any) -> Any:
    def emit(a: Any, b: Any, so_far: Any) -> Any:
        if VNNI:
            return _vnni(builder, "vpdpbusd", _I8, a, b, so_far)
        factors = _seen_as(builder, _I8, a, b)
        if ARM_DOT:
            return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", so_far.type, so_far, *factors)
        shorts = ir.VectorType(_I16, 2 * _REGISTER)
        halves = call_llvm(builder, _X86.format("pmaddubs.w" if AVX512 else "pmadd.ub.sw"), shorts, *factors)
        return builder.add(so_far, _x86_pairs(builder, halves, shorts([1] * shorts.count)))

    return _by_register(builder, emit, codes, weights, sums)


def top_of_low_product(builder: Any, words: Any, factors: Any) -> Any:
    """(the word's low 16 bits, unsigned, times a factor below 2**16) >> 16."""
    if not AVX2:
        low = builder.and_(words, constant(words.type, 0xFFFF))
        return builder.lshr(builder.mul(low, factors), constant(words.type, 16))

    def emit(a: Any, b: Any) -> Any:
        shorts = _seen_as(builder, _I16, a, b)
        return builder.bitcast(call_llvm(builder, _X86.format("pmulhu.w"), shorts[0].type, *shorts), a.type)

    return _by_register(builder, emit, words, factors)


def prefetch(builder: Any, pointer: Any, index: Any, locality: int = 3) -> None:
    """Into the first cache or, with a locality of 2, the second. No address is wrong."""
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(locality), _I32(1))


@intrinsic
def pause(_: Any) -> Any:
    """In a loop that waits, this leaves the core to its other thread."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        if AVX2:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.void(), generate


def permutable(entries: Array) -> Array:
    """Tables of 256 int16, each followed by what `permute` needs besides.

    AVX2 looks up 16 bytes at a time, and gives 0 for a negative index. So, for the low bytes and then the high ones,
    each row of 16 is kept as its xor with the one before, starting anew at entry 128.
    """
    rows = entries.view(np.uint8).reshape(-1, 2, 8, 16, 2).transpose(0, 4, 1, 2, 3)
    changes = rows ^ np.pad(rows[..., :-1, :], [(0, 0)] * 3 + [(1, 0), (0, 0)])
    return np.hstack([entries, np.ascontiguousarray(changes).reshape(len(entries), -1).view(np.int16)])


def _permuted_words(builder: Any, table: Any, codes: Any) -> Any:
    vector, name = ir.VectorType(_I16, PERMUTED), "llvm.x86.avx512.vpermi2var.hi.512"
    index, entries = builder.zext(codes, vector), builder.bitcast(table, vector.as_pointer())
    parts = [builder.load(builder.gep(entries, [_I64(i)]), align=1) for i in range(8)]
    found = [call_llvm(builder, name, vector, low, index, high) for low, high in zip(parts[::2], parts[1::2])]
    for bit in (64, 128):
        is_set = builder.icmp_signed("!=", builder.and_(index, vector([bit] * PERMUTED)), vector(None))
        found = [builder.select(is_set, high, low) for low, high in zip(found[::2], found[1::2])]
    return found[0]


def _shuffled_bytes(builder: Any, table: Any, codes: Any, size: int) -> Any:
    vector = codes.type
    rows = builder.bitcast(builder.gep(table, [_I64(256)]), ir.VectorType(_I8, 16).as_pointer())
    index, found = builder.and_(codes, vector([127] * PERMUTED)), [vector(None)] * (2 * size)
    for number in range(8):
        for half in range(2 * size):
            row = builder.load(builder.gep(rows, [_I64(8 * half + number)]), align=1)
            both = lanes_of(builder, row, row, [*range(16)] * 2)
            found[half] = builder.xor(found[half], call_llvm(builder, "llvm.x86.avx2.pshuf.b", vector, both, index))
        index = builder.sub(index, vector([16] * PERMUTED))
    is_upper = builder.icmp_signed("<", codes, vector(None))
    planes = [builder.select(is_upper, upper, lower) for lower, upper in zip(found[::2], found[1::2])]
    mixed = lanes_of(
        builder, planes[0], planes[-1], [i // size + PERMUTED * (i % size) for i in range(size * PERMUTED)]
    )
    return builder.bitcast(mixed, ir.VectorType(ir.IntType(8 * size), PERMUTED))


@intrinsic
def permute(_: Any, table: Any, x: Any, y: Any) -> Any:
    """y = table[x] for PERMUTED bytes, in registers. The table is `permutable`."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        if PERMUTED and x.dtype.bitwidth == 8:
            source, target = (
                builder.bitcast(at, ir.VectorType(at.type.pointee, PERMUTED).as_pointer()) for at in values[1:]
            )
            codes, size = builder.load(source, align=1), y.dtype.bitwidth // 8
            found = (
                _permuted_words(builder, values[0], codes)
                if AVX512
                else _shuffled_bytes(builder, values[0], codes, size)
            )
            builder.store(
                found if found.type == target.type.pointee else builder.trunc(found, target.type.pointee),
                target,
                align=1,
            )
        return context.get_dummy_value()

    return types.void(table, x, y), generate
