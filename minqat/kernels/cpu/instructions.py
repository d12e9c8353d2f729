"""What this CPU offers, and its multiply-adds as LLVM instructions. With `amx`, the only place that names any.

An integer multiply-add works on *words*: lanes of 32 bits that each hold a *pair* of int16, or a *quad* of bytes. It
multiplies two words value by value, and adds all the products to an int32 sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from minqat.kernels.primitives import LANES, call_llvm, constant, mangled

FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
AVX2, AVX512, ARM_DOT = "+avx2" in FEATURES, "+avx512bw" in FEATURES, "+dotprod" in FEATURES
VNNI = "+avx512vnni" in FEATURES if AVX512 else "+avxvnni" in FEATURES
HAS_QUADS = AVX2 or ARM_DOT
# Without VNNI, x86 adds a quad's products two at a time in int16, which saturates if their weights' sum passes this.
QUAD_LIMIT = 128 if AVX2 and not VNNI else None
QUAD_CODES = (-128, 127) if ARM_DOT else (0, 255)  # what the activations' bytes mean. The weights' are signed
PERMUTED = 32 * AVX512  # values that `permute` looks up at once, if this CPU can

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


def prefetch(builder: Any, pointer: Any, index: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))


@intrinsic
def pause(_: Any) -> Any:
    """In a loop that waits, this leaves the core to its other thread."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        if AVX2:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def permute(_: Any, table: Any, x: Any, y: Any) -> Any:
    """y = table[x] for PERMUTED bytes, with all 256 entries of int16 in registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        if PERMUTED and x.dtype.bitwidth == 8:
            kinds = [ir.VectorType(pointer.type.pointee, PERMUTED) for pointer in values]
            entries, source, target = (builder.bitcast(at, kind.as_pointer()) for at, kind in zip(values, kinds))
            vector, name = kinds[0], "llvm.x86.avx512.vpermi2var.hi.512"
            index = builder.zext(builder.load(source, align=1), vector)
            parts = [builder.load(builder.gep(entries, [_I64(i)]), align=1) for i in range(8)]
            found = [call_llvm(builder, name, vector, low, index, high) for low, high in zip(parts[::2], parts[1::2])]
            for bit in (64, 128):
                is_set = builder.icmp_signed("!=", builder.and_(index, vector([bit] * PERMUTED)), vector(None))
                found = [builder.select(is_set, high, low) for low, high in zip(found[::2], found[1::2])]
            builder.store(builder.trunc(found[0], kinds[2]), target, align=1)
        return context.get_dummy_value()

    return types.void(table, x, y), generate
