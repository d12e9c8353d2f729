"""The vocabulary of CPU kernels: pointers, and vectors of LANES values that load, store and do arithmetic.

A loop over `size` values is written once, with no separate tail:

    for i in range(0, size, LANES):
        store(y, i, load(x, i, size - i) * 2, size - i)

The last argument is how many values are left. Lanes past it are loaded as zeros, and never stored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from minqat.kernels.cpu.instructions import AVX512
from minqat.kernels.primitives import (
    LANES,
    Lanes,
    call_llvm,
    coerce,
    common_type,
    element,
    inline,
    lanewise,
    mangled,
    spread,
)

# A kernel's annotations are its C signature.
Floats: TypeAlias = Any
Doubles: TypeAlias = Any
Ints: TypeAlias = Any
Longs: TypeAlias = Any
Shorts: TypeAlias = Any
Bytes: TypeAlias = Any
Items: TypeAlias = Any  # of the dtype that the first such argument has: the kernel is compiled for each
Codes: TypeAlias = Any  # of the dtype that this argument has, likewise
Routine: TypeAlias = Any  # another kernel, to `invoke`
ARGUMENT_TYPES = {
    "Floats": types.CPointer(types.float32),
    "Doubles": types.CPointer(types.float64),
    "Ints": types.CPointer(types.int32),
    "Longs": types.CPointer(types.int64),
    "Shorts": types.CPointer(types.int16),
    "Bytes": types.CPointer(types.uint8),
    "Routine": types.int64,
    "int": types.int64,
}

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_LANE_NUMBERS = ir.Constant(ir.VectorType(_I32, LANES), list(range(LANES)))


def _define_operator(functions: Sequence[Any], real: str, whole: str, comparison: str | None = None) -> None:
    """Give Lanes a Python operator. A scalar operand is cast to the vector's type and spread over it."""

    def typer(a: Any, b: Any) -> Any:
        if isinstance(common := common_type([a, b]), Lanes):
            return Lanes(types.boolean) if comparison else common
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        name = real if isinstance(element(common_type(signature.args)), types.Float) else whole
        prefix = [comparison] if comparison else []
        generate = lanewise(lambda b, x, y: getattr(b, name)(*prefix, x, y), *signature.args)[1]
        return generate(context, builder, signature, values)

    for function in functions:
        type_callable(function)(lambda _: typer)
        for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(function, *pair)(lower)


_define_operator([operator.add, operator.iadd], "fadd", "add")
_define_operator([operator.sub, operator.isub], "fsub", "sub")
_define_operator([operator.mul, operator.imul], "fmul", "mul")
_define_operator([operator.truediv], "fdiv", "sdiv")
_define_operator([operator.and_], "and_", "and_")
_define_operator([operator.or_], "or_", "or_")
_define_operator([operator.lshift], "shl", "shl")
_define_operator([operator.rshift], "ashr", "ashr")
_define_operator([operator.ne], "fcmp_unordered", "icmp_signed", "!=")
for _function, _symbol in ((operator.eq, "=="), (operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">=")):
    _define_operator([_function], "fcmp_ordered", "icmp_signed", _symbol)
type_callable(operator.neg)(lambda _: lambda x: x if x == Lanes(types.float32) else None)
lower_builtin(operator.neg, Lanes)(lambda _, builder, signature, values: builder.fneg(values[0]))


@inline
def whole_vectors(size: int) -> int:
    """Rounded up to a multiple of LANES."""
    return (size + LANES - 1) & -LANES


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same value in every lane."""
    return Lanes(element(value))(value), lambda _, builder, signature, values: spread(builder, values[0])


@intrinsic
def lane_numbers(_: Any) -> Any:
    return Lanes(types.int32)(), lambda *_: _LANE_NUMBERS


@intrinsic
def offset(_: Any, pointer: Any, index: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, signature, values: builder.gep(values[0], values[1:])


@intrinsic
def pointing(_: Any, address: Any, to: Any) -> Any:
    """An address, or another pointer, as a pointer to a NumPy type, or like a pointer."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        cast = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return cast(values[0], context.get_value_type(signature.return_type))

    return (to if isinstance(to, types.CPointer) else types.CPointer(to.instance_type))(address, to), generate


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, signature, values: builder.ptrtoint(values[0], _I64)


@intrinsic
def read(_: Any, record: Any, table: Any, index: Any) -> Any:
    """One row of a table of int64, as the NamedTuple that it was written from."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        size = len(signature.return_type)
        row = builder.gep(values[1], [builder.mul(values[2], _I64(size))])
        return cgutils.pack_array(builder, [builder.load(builder.gep(row, [_I64(i)])) for i in range(size)])

    fields = types.NamedUniTuple(types.int64, len(record.instance_class._fields), record.instance_class)
    return fields(record, table, types.int64), generate


@intrinsic
def item_size(_: Any, pointer: Any) -> Any:
    """In bytes. It is a constant, so a branch on it costs nothing."""
    return types.int64(pointer), lambda *_: _I64(pointer.dtype.bitwidth // 8)


@intrinsic
def present(_: Any, pointer: Any) -> Any:
    """Whether an optional input was given."""
    return types.boolean(pointer), lambda _, builder, signature, values: cgutils.is_not_null(builder, values[0])


@intrinsic
def absent(_: Any, pointer: Any) -> Any:
    """A pointer of the same type that is not `present`."""
    return pointer(pointer), lambda _, builder, signature, values: ir.Constant(values[0].type, None)


@intrinsic
def invoke(_: Any, routine: Any, arguments: Any) -> Any:
    """Call another kernel with a tuple of pointers and int64. It is compiled once, not into each caller."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), unpacked)
        return context.get_dummy_value()

    return types.void(routine, arguments), generate


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    """A float argument of a kernel, which travels as its bits."""
    return lanewise(lambda b, x: b.bitcast(b.trunc(x, _I32), ir.FloatType()), bits, result=types.float32)


def emit_mask(builder: Any, left: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, spread(builder, builder.trunc(left, _I32)))


def _vector_at(builder: Any, pointer: Any, index: Any) -> tuple[Any, Any]:
    vector = ir.VectorType(pointer.type.pointee, LANES)
    return vector, builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def emit_load(builder: Any, pointer: Any, index: Any, mask: Any = None) -> Any:
    vector, address = _vector_at(builder, pointer, index)
    if mask is None:
        return builder.load(address, align=1)
    return call_llvm(builder, f"llvm.masked.load.{mangled(vector)}.p0", vector, address, _I32(1), mask, vector(None))


def emit_store(builder: Any, pointer: Any, index: Any, values: Any, mask: Any = None) -> None:
    vector, address = _vector_at(builder, pointer, index)
    if mask is None:
        builder.store(values, address, align=1)
    else:
        call_llvm(builder, f"llvm.masked.store.{mangled(vector)}.p0", ir.VoidType(), values, address, _I32(1), mask)


def _copy_first(builder: Any, target: Any, source: Any, left: Any) -> None:
    """Fewer than LANES values, as 8, 4, 2 and 1 of them. Masked moves are slow or missing before AVX-512."""
    left = builder.select(builder.icmp_signed(">", left, _I64(0)), left, _I64(0))
    for size in (8, 4, 2, 1):
        with builder.if_then(cgutils.is_not_null(builder, builder.and_(left, _I64(size)))):
            done, piece = builder.and_(left, _I64(-2 * size)), ir.VectorType(source.type.pointee, size).as_pointer()
            origin, place = (builder.bitcast(builder.gep(each, [done]), piece) for each in (source, target))
            builder.store(builder.load(origin, align=1), place, align=1)


def _load_first(builder: Any, start: Any, left: Any, slot: Any) -> None:
    vector, mask = slot.type.pointee, emit_mask(builder, left)
    if AVX512:
        builder.store(emit_load(builder, start, _I64(0), mask), slot)
        return
    # Reading on is harmless within the page of a value that is wanted.
    in_page = builder.icmp_unsigned(
        "<=", builder.and_(builder.ptrtoint(start, _I64), _I64(4095)), _I64(4096 - 8 * LANES)
    )
    with builder.if_else(builder.and_(in_page, builder.icmp_signed(">", left, _I64(0))), likely=True) as (safe, near):
        with safe:
            builder.store(builder.select(mask, emit_load(builder, start, _I64(0)), vector(None)), slot)
        with near:
            room = cgutils.alloca_once_value(builder, vector(None))
            _copy_first(builder, builder.bitcast(room, start.type), start, left)
            builder.store(builder.load(room), slot)


def _store_first(builder: Any, start: Any, left: Any, vector: Any) -> None:
    if AVX512:
        emit_store(builder, start, _I64(0), vector, emit_mask(builder, left))
    else:
        _copy_first(builder, start, builder.bitcast(cgutils.alloca_once_value(builder, vector), start.type), left)


def _whole_or_part(builder: Any, left: Any) -> Any:
    return builder.if_else(builder.icmp_signed(">=", left, _I64(LANES)), likely=True)


@intrinsic
def load(_: Any, pointer: Any, index: Any, left: Any) -> Any:
    """Up to LANES values from pointer[index:], and zeros in the lanes that are left over."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        start, at, count = values
        slot = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
        with _whole_or_part(builder, count) as (whole, part):
            with whole:
                builder.store(emit_load(builder, start, at), slot)
            with part:
                _load_first(builder, builder.gep(start, [at]), count, slot)
        return builder.load(slot)

    return Lanes(pointer.dtype)(pointer, types.int64, types.int64), generate


@intrinsic
def store(_: Any, pointer: Any, index: Any, lanes: Any, left: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        vector = coerce(context, builder, values[2], signature.args[2], Lanes(pointer.dtype))
        with _whole_or_part(builder, values[3]) as (whole, part):
            with whole:
                emit_store(builder, values[0], values[1], vector)
            with part:
                _store_first(builder, builder.gep(values[0], [values[1]]), values[3], vector)
        return context.get_dummy_value()

    return types.void(pointer, types.int64, lanes, types.int64), generate


@intrinsic
def first(_: Any, left: Any) -> Any:
    """True in the first `left` lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        capped = builder.select(builder.icmp_signed("<", values[0], _I64(LANES)), values[0], _I64(LANES))
        return emit_mask(builder, capped)

    return Lanes(types.boolean)(types.int64), generate


@intrinsic
def convert(_: Any, lanes: Any, to: Any) -> Any:
    """Lanes as a NumPy type, or as the type that a pointer holds. A float is cut towards zero, and must then fit."""
    target = to.dtype if isinstance(to, types.CPointer) else to.instance_type

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        vector = context.get_value_type(Lanes(target))
        if isinstance(lanes.dtype, types.Float):
            return (builder.fpext if isinstance(target, types.Float) else builder.fptosi)(values[0], vector)
        if isinstance(target, types.Float):
            return builder.sitofp(values[0], vector)
        widen = builder.sext if getattr(lanes.dtype, "signed", False) else builder.zext
        return (widen if vector.element.width > values[0].type.element.width else builder.trunc)(values[0], vector)

    return Lanes(target)(lanes, to), generate


@intrinsic
def gather(_: Any, pointer: Any, indices: Any) -> Any:
    """pointer[index] for each lane. Every lane's index must be in range."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        vector = context.get_value_type(signature.return_type)(None)
        for lane in map(_I32, range(LANES)):
            address = builder.gep(values[0], [builder.extract_element(values[1], lane)])
            vector = builder.insert_element(vector, builder.load(address), lane)
        return vector

    return Lanes(pointer.dtype)(pointer, indices), generate


def _reduction(real: Callable[..., Any], whole: Callable[..., Any]) -> Any:
    """Combine the two halves of a vector until one lane is left: always in the same order."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        combine, vector = real if isinstance(signature.return_type, types.Float) else whole, values[0]
        while half := vector.type.count // 2:
            picks = [ir.Constant(ir.VectorType(_I32, half), list(range(at, at + half))) for at in (0, half)]
            vector = combine(builder, *[builder.shuffle_vector(vector, vector, pick) for pick in picks])
        return builder.extract_element(vector, _I32(0))

    return intrinsic(lambda _, lanes: (lanes.dtype(lanes), generate))


total = _reduction(ir.IRBuilder.fadd, ir.IRBuilder.add)
greatest = _reduction(  # for values without NaN
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b),
    lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b),
)
