"""What a GPU thread can do that Python has no word for.

Kernels work on raw pointers and int64, with no Numba arrays: those would cost seven words each and a check
for a negative index at every access. A tuple of values is a row of registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from minqat.kernels.primitives import call_llvm

WARP = 32
QUAD = 4  # values that one thread moves with one instruction

INT32, INT64 = ir.IntType(32), ir.IntType(64)
GLOBAL_SPACE, SHARED_SPACE = 1, 3
Generate = Callable[[Any, Any, Any, Sequence[Any]], Any]


def special_register(builder: Any, name: str) -> Any:
    return builder.zext(call_llvm(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", INT32), INT64)


def global_pointer(builder: Any, address: Any, pointee: Any) -> Any:
    """Naming the address space lets the compiler use the faster instructions for global memory."""
    return builder.addrspacecast(builder.inttoptr(address, pointee.as_pointer(GLOBAL_SPACE)), pointee.as_pointer())


def unpack(builder: Any, values: Any, count: int) -> list[Any]:
    return [builder.extract_value(values, index) for index in range(count)]


def _cast_to(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], tuple[Any, Generate]]:
    """The signature and code of an intrinsic whose `emit(builder, *values)` gets arguments of these types."""

    def wrap(emit: Callable[..., Any]) -> tuple[Any, Generate]:
        def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
            value = emit(builder, *values)
            if isinstance(value, list):
                return context.make_tuple(builder, result, value)
            return context.get_dummy_value() if result == types.void else value

        return result(*parameters), generate

    return wrap


@intrinsic
def thread(_: Any) -> Any:
    """This thread's number in its block."""
    return _cast_to(types.int64)(lambda builder: special_register(builder, "tid"))


@intrinsic
def barrier(_: Any) -> Any:
    """Wait for the whole block, whose writes are then visible."""
    return _cast_to(types.void)(lambda builder: call_llvm(builder, "llvm.nvvm.barrier0", ir.VoidType()))


@intrinsic
def shared_memory(_: Any, dtype: Any) -> Any:
    """The block's shared memory, whose size is given at the launch."""
    pointer = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        if "shared" not in builder.module.globals:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), "shared", SHARED_SPACE)
            memory.linkage, memory.align = "external", 16
        wanted = context.get_value_type(pointer)
        return builder.addrspacecast(
            builder.bitcast(builder.module.globals["shared"], wanted.pointee.as_pointer(SHARED_SPACE)), wanted
        )

    return pointer(dtype), generate


@intrinsic
def split(_: Any, index: Any, size: Any) -> Any:
    """divmod for numbers that are not negative, which is several times cheaper."""

    def emit(builder: Any, index: Any, size: Any) -> Any:
        quotient = builder.udiv(index, size)
        return [quotient, builder.sub(index, builder.mul(quotient, size))]

    return _cast_to(types.UniTuple(types.int64, 2), types.int64, types.int64)(emit)


@intrinsic
def offset(_: Any, pointer: Any, count: Any) -> Any:
    return _cast_to(pointer, pointer, types.int64)(lambda builder, pointer, count: builder.gep(pointer, [count]))


@intrinsic
def present(_: Any, pointer: Any) -> Any:
    """False for an optional array that was not given."""
    return _cast_to(types.boolean, pointer)(
        lambda builder, pointer: builder.icmp_unsigned("!=", pointer, pointer.type(None))
    )


@intrinsic
def retyped(_: Any, pointer: Any, dtype: Any) -> Any:
    wanted = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.bitcast(values[0], context.get_value_type(wanted))

    return wanted(pointer, dtype), generate


@intrinsic
def exchange(_: Any, value: Any, distance: Any) -> Any:
    """The value of the lane whose number is this one's xor `distance`. The whole warp must call it."""

    def emit(builder: Any, value: Any, distance: Any) -> Any:
        signature = ir.FunctionType(INT32, [INT32, INT32])

        def shuffle(word: Any) -> Any:
            return builder.asm(signature, "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", [word, distance], True)

        if value.type != INT64:
            return builder.bitcast(shuffle(builder.bitcast(value, INT32)), value.type)
        low, high = (shuffle(builder.trunc(builder.lshr(value, INT64(bits)), INT32)) for bits in (0, 32))
        return builder.or_(builder.zext(low, INT64), builder.shl(builder.zext(high, INT64), INT64(32)))

    return _cast_to(value, value, types.int32)(emit)


@intrinsic
def atomic_add(_: Any, pointer: Any, at: Any, amount: Any) -> Any:
    """For whole numbers only: their sum does not depend on the order."""
    if not isinstance(pointer.dtype, types.Integer):
        return None
    return _cast_to(types.void, pointer, types.int64, pointer.dtype)(
        lambda builder, pointer, at, amount: builder.atomic_rmw("add", builder.gep(pointer, [at]), amount, "monotonic")
    )


def _quad_pointer(builder: Any, pointer: Any, at: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [at]), ir.VectorType(pointer.type.pointee, QUAD).as_pointer())


@intrinsic
def starts_quad(_: Any, pointer: Any, at: Any) -> Any:
    """Whether this address is aligned for `load_quad` and `store_quad`."""
    low_bits = INT64(QUAD * pointer.dtype.bitwidth // 8 - 1)

    def emit(builder: Any, source: Any, at: Any) -> Any:
        address = builder.ptrtoint(builder.gep(source, [at]), INT64)
        return builder.icmp_unsigned("==", builder.and_(address, low_bits), INT64(0))

    return _cast_to(types.boolean, pointer, types.int64)(emit)


@intrinsic
def load_quad(_: Any, pointer: Any, at: Any) -> Any:
    alignment = QUAD * pointer.dtype.bitwidth // 8

    def emit(builder: Any, source: Any, at: Any) -> Any:
        vector = builder.load(_quad_pointer(builder, source, at), align=alignment)
        return [builder.extract_element(vector, INT32(lane)) for lane in range(QUAD)]

    return _cast_to(types.UniTuple(pointer.dtype, QUAD), pointer, types.int64)(emit)


@intrinsic
def store_quad(_: Any, pointer: Any, at: Any, values: Any) -> Any:
    alignment = QUAD * pointer.dtype.bitwidth // 8

    def emit(builder: Any, target: Any, at: Any, values: Any) -> None:
        vector = ir.VectorType(target.type.pointee, QUAD)(None)
        for lane, value in enumerate(unpack(builder, values, QUAD)):
            vector = builder.insert_element(vector, value, INT32(lane))
        builder.store(vector, _quad_pointer(builder, target, at), align=alignment)

    return _cast_to(types.void, pointer, types.int64, types.UniTuple(pointer.dtype, QUAD))(emit)


def gatherer(length: int) -> Any:
    """`gather(pointer, at, step, count)`: a tuple of `length` values, `step` apart, and zero after `count`."""

    def emit(builder: Any, source: Any, at: Any, step: Any, count: Any) -> Any:
        values, source = [], builder.gep(source, [at])
        for index in range(length):
            skipped = builder.block
            with builder.if_then(builder.icmp_signed(">", count, INT32(index))):
                loaded, taken = builder.load(source), builder.block
            values.append(builder.phi(loaded.type))
            values[-1].add_incoming(loaded, taken)
            values[-1].add_incoming(loaded.type(0), skipped)
            source = builder.gep(source, [step])
        return values

    @intrinsic
    def gather(_: Any, pointer: Any, at: Any, step: Any, count: Any) -> Any:
        return _cast_to(types.UniTuple(pointer.dtype, length), pointer, types.int64, types.int64, types.int32)(emit)

    return gather


@intrinsic
def scatter(_: Any, pointer: Any, at: Any, step: Any, count: Any, values: Any) -> Any:
    """Store the first `count` values of a tuple, `step` apart."""
    length = len(values)

    def emit(builder: Any, target: Any, at: Any, step: Any, count: Any, values: Any) -> None:
        target = builder.gep(target, [at])
        for index, value in enumerate(unpack(builder, values, length)):
            with builder.if_then(builder.icmp_signed(">", count, INT32(index))):
                builder.store(value, target)
            target = builder.gep(target, [step])

    row = types.UniTuple(pointer.dtype, length)
    return _cast_to(types.void, pointer, types.int64, types.int64, types.int32, row)(emit)


@intrinsic
def each(typing: Any, formula: Any, *operands: Any) -> Any:
    """Apply a scalar formula along the tuples among its operands, which are as long as the first.

    Any other operand goes to every call. A formula with several results gives a tuple for each.
    """
    length = len(operands[0])
    mapped = [isinstance(kind, types.UniTuple) and len(kind) == length for kind in operands]
    kinds = [kind.dtype if is_mapped else kind for kind, is_mapped in zip(operands, mapped)]
    scalar = typing.resolve_function_type(formula, kinds, {})
    several = isinstance(scalar.return_type, types.BaseTuple)
    rows = [types.UniTuple(kind, length) for kind in (scalar.return_type if several else [scalar.return_type])]
    result = types.Tuple(rows) if several else rows[0]

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        apply, given, results = context.get_function(formula, scalar), unpack(builder, values[1], len(kinds)), []
        for index in range(length):
            picked = [builder.extract_value(v, index) if is_mapped else v for v, is_mapped in zip(given, mapped)]
            value = apply(builder, [context.cast(builder, *triple) for triple in zip(picked, kinds, scalar.args)])
            results.append(unpack(builder, value, len(rows)) if several else [value])
        made = [context.make_tuple(builder, row, column) for row, column in zip(rows, zip(*results))]
        return context.make_tuple(builder, result, made) if several else made[0]

    return result(formula, types.StarArgTuple.from_types(operands)), generate


def _dp4a(builder: Any, *values: Any) -> Any:
    return builder.asm(ir.FunctionType(INT32, [INT32] * 3), "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", values, False)


@intrinsic
def dot_of_bytes(_: Any, a: Any, b: Any, total: Any) -> Any:
    """The int32 `total`, plus the four products of the int8 in two words."""
    return _cast_to(types.int32, types.int32, types.int32, types.int32)(_dp4a)


@intrinsic
def outer_product(_: Any, sums: Any, column: Any, row: Any) -> Any:
    """sums[i][j] + column[i] * row[j]. Whole numbers are words of four int8, as in `dot_of_bytes`."""
    height, width = len(column), len(row)

    def multiply_add(builder: Any, *values: Any) -> Any:
        kind = values[0].type
        return _dp4a(builder, *values) if kind == INT32 else call_llvm(builder, "llvm.fma.f32", kind, *values)

    def emit(builder: Any, sums: Any, column: Any, row: Any) -> Any:
        for i, left in enumerate(unpack(builder, column, height)):
            for j, right in enumerate(unpack(builder, row, width)):
                value = multiply_add(builder, left, right, builder.extract_value(sums, [i, j]))
                sums = builder.insert_value(sums, value, [i, j])
        return sums

    return _cast_to(sums, sums, column, row)(emit)


@intrinsic
def low_bytes(_: Any, shorts: Any) -> Any:
    """The low byte of each of an int64's four int16, as one word."""

    def emit(builder: Any, shorts: Any) -> Any:
        halves = [builder.trunc(builder.lshr(shorts, INT64(bits)), INT32) for bits in (0, 32)]
        return builder.asm(ir.FunctionType(INT32, [INT32] * 2), "prmt.b32 $0, $1, $2, 0x6420;", "=r,r,r", halves, False)

    return _cast_to(types.int32, types.int64)(emit)


_MMA = "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$0, $1}, {$2}, {$3}, {$4, $5};"


@intrinsic
def warp_product(_: Any, sums: Any, rows: Any, columns: Any) -> Any:
    """Add products of int8 matrices on the tensor cores. The whole warp must call it.

    rows[i] is this lane's share of 8 rows, and columns[j] of 8 columns: lane 4g + t has words of row or column g. Which
    terms a word holds is the caller's choice, if both sides agree. The lane's sums[i][2j] and sums[i][2j + 1] are
    those of row g with columns 2t and 2t + 1.
    """
    signature = ir.FunctionType(ir.LiteralStructType([INT32] * 2), [INT32] * 4)
    # Words go outermost, so that no instruction waits for the one before it.
    order = list(itertools.product(range(len(rows.dtype)), range(len(rows)), range(len(columns))))

    def emit(builder: Any, sums: Any, rows: Any, columns: Any) -> Any:
        for word, i, j in order:
            places = [i, 2 * j], [i, 2 * j + 1]
            factors = builder.extract_value(rows, [i, word]), builder.extract_value(columns, [j, word])
            before = [builder.extract_value(sums, place) for place in places]
            after = builder.asm(signature, _MMA, "=r,=r,r,r,r,r", [*factors, *before], True)
            for value, place in zip(unpack(builder, after, 2), places):
                sums = builder.insert_value(sums, value, place)
        return sums

    return _cast_to(sums, sums, rows, columns)(emit)
