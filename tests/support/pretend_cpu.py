"""Run tests as if the CPU had other instructions: python -m tests.support.pretend_cpu FEATURES PYTEST-ARGUMENTS

The kernels choose their forms, tiles and packing for FEATURES, such as "+avx2,+avxvnni". Each x86 instruction that
they name is replaced by its definition in Intel's manual, in plain LLVM or, for AMX, in NumPy.
"""

import ctypes
import sys
from unittest import mock

import numpy as np
import pytest
from llvmlite import ir
from numba.core.registry import cpu_target

from minqat.kernels import primitives

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


def _vector(kind, value):
    return ir.Constant(kind, [value] * kind.count)


def _every(builder, x, step, start):
    return builder.shuffle_vector(
        x, x, ir.VectorType(I32, x.type.count // step)(list(range(start, x.type.count, step)))
    )


def _widened(builder, x, item, signed):
    count = x.type.count * x.type.element.width // item.width
    return (builder.sext if signed else builder.zext)(
        builder.bitcast(x, ir.VectorType(item, count)), ir.VectorType(I32, count)
    )


def _dot(builder, a, b, item, a_signed, terms):
    products = builder.mul(_widened(builder, a, item, a_signed), _widened(builder, b, item, True))
    total = _every(builder, products, terms, 0)
    for start in range(1, terms):
        total = builder.add(total, _every(builder, products, terms, start))
    return total


def _saturated(builder, x, result):
    for comparison, limit in (("<", -(2**15)), (">", 2**15 - 1)):
        x = builder.select(builder.icmp_signed(comparison, x, _vector(x.type, limit)), _vector(x.type, limit), x)
    return builder.trunc(x, result)


def _high_half(builder, result, a, b):
    product = builder.mul(*[_widened(builder, x, I16, False) for x in (a, b)])
    return builder.trunc(builder.lshr(product, _vector(product.type, 16)), result)


def _picked(builder, result, low, index, high):
    both = builder.shuffle_vector(low, high, ir.VectorType(I32, 64)(list(range(64))))
    index, found = builder.and_(index, _vector(index.type, 63)), result(None)
    for lane in map(I32, range(32)):
        found = builder.insert_element(found, builder.extract_element(both, builder.extract_element(index, lane)), lane)
    return found


DEFINITIONS = {
    "vpdpbusd": lambda builder, _, sums, a, b: builder.add(sums, _dot(builder, a, b, I8, False, 4)),
    "vpdpwssd": lambda builder, _, sums, a, b: builder.add(sums, _dot(builder, a, b, I16, True, 2)),
    "pmaddw": lambda builder, _, a, b: _dot(builder, a, b, I16, True, 2),
    "pmaddubs": lambda builder, result, a, b: _saturated(builder, _dot(builder, a, b, I8, False, 2), result),
    "pmulhu": _high_half,
    "vpermi2var": _picked,
}


class Tiles:
    """One thread's AMX registers. Every tile must be configured as 16 rows of 64 bytes."""

    def __init__(self):
        self.tiles, self.faults, self.products = None, [], 0

    def rows(self, address, stride):
        return [np.ctypeslib.as_array((ctypes.c_uint8 * 64).from_address(address + row * stride)) for row in range(16)]

    def ldtilecfg(self, address, *_):
        config = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
        widths = config[16:48].view(np.uint16)
        assert config[0] == 1 and not config[1:16].any(), "the palette, the first row and the reserved bytes"
        assert widths.tolist() == [64] * 8 + [0] * 8 and config[48:].tolist() == [16] * 8 + [0] * 8
        self.tiles = np.zeros((8, 16, 64), np.uint8)

    def tileloadd64(self, tile, address, stride):
        self.tiles[tile] = self.rows(address, stride)

    def tilestored64(self, tile, address, stride):
        for row, values in zip(self.rows(address, stride), self.tiles[tile]):
            row[:] = values

    def tdpbusd(self, sums, a, b):
        assert len({sums, a, b}) == 3
        right = self.tiles[b].view(np.int8).reshape(16, 16, 4).swapaxes(1, 2).reshape(64, 16)
        self.tiles[sums].view(np.int32)[...] += self.tiles[a].astype(np.int32) @ right
        self.products += 1


TILES, TILE_OPS = Tiles(), ["ldtilecfg", "tileloadd64", "tilestored64", "tdpbusd"]


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def _run_tile_op(number, *operands):
    try:
        getattr(TILES, TILE_OPS[number])(*operands)
    except Exception as error:  # which cannot pass through native code
        TILES.faults.append(error)


def _emulating(call_llvm):
    def call(builder, name, result, *values):
        parts = name.split(".")
        if parts[1:3] == ["x86", "avx512"]:
            return DEFINITIONS[parts[3]](builder, result, *values)
        if parts[-1] not in TILE_OPS:
            return call_llvm(builder, name, result, *values)
        words = [builder.ptrtoint(x, I64) if x.type.is_pointer else builder.zext(x, I64) for x in values]
        address = I64(ctypes.cast(_run_tile_op, ctypes.c_void_p).value)
        function = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer())
        return builder.call(function, [I64(TILE_OPS.index(parts[-1])), *words, I64(0), I64(0)][:4])

    return call


def main(features, *arguments):
    primitives.call_llvm = _emulating(primitives.call_llvm)
    with mock.patch.object(type(cpu_target.target_context.codegen()), "magic_tuple", lambda _: ("", "", features)):
        from minqat.kernels.cpu import amx, program
    amx.is_granted = lambda: "+amx-int8" in features
    program.offer = lambda *_: None  # so that one thread has the tiles
    status = pytest.main(list(arguments))
    assert not TILES.faults, TILES.faults[0]
    assert bool(TILES.products) == amx.is_granted()
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
