"""The operations that formulas are written in. Each takes float32 scalars, or vectors of `Lanes`.

They emit LLVM instructions directly, so nothing widens to float64 or int64 as it would in plain Numba
code. No fast-math flag is set: a multiply and an add are fused only where `fma` says so.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

from minqat.ops.training import SCRAMBLE_MULTIPLIERS

LANES = 16  # LLVM splits a vector into the registers that the CPU has: two of AVX2, four of NEON

# A function that kernels call, compiled into each of them.
inline: Callable[[Any], Any] = register_jitable(forceinline=True, error_model="numpy")


class Lanes(types.Type):
    """The Numba type of LANES values that are operated on together."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Lanes) else types.unliteral(kind)


def like(kind: Any, dtype: Any) -> Any:
    """A scalar or vector of `dtype`, whichever `kind` is."""
    return Lanes(dtype) if isinstance(kind, Lanes) else dtype


def common_type(kinds: Sequence[Any]) -> Any:
    """The type of the first vector, or else of the first scalar. The other operands are cast to it."""
    return next((kind for kind in kinds if isinstance(kind, Lanes)), types.unliteral(kinds[0]))


def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def coerce(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    if isinstance(kind, Lanes):
        assert kind == wanted, f"{kind} does not mix with {wanted}: convert it"
        return value
    value = context.cast(builder, value, kind, element(wanted))
    return spread(builder, value) if isinstance(wanted, Lanes) else value


def constant(kind: Any, value: float) -> Any:
    """A constant of an LLVM scalar or vector type."""
    return ir.Constant(kind, [value] * LANES if isinstance(kind, ir.VectorType) else value)


def mangled(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def lanewise(emit: Callable[..., Any], *kinds: Any, result: Any = None) -> tuple[Any, Callable[..., Any]]:
    """The signature and code of an intrinsic whose `emit(builder, *values)` gets operands of one type."""
    common = common_type(kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return emit(builder, *[coerce(context, builder, *pair, common) for pair in zip(values, signature.args)])

    return (common if result is None else like(common, result))(*kinds), generate


def _math(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        kind = values[0].type
        if builder.module.triple.startswith("nvptx"):  # NVIDIA's compiler knows these by their names in libdevice
            return call_llvm(builder, f"__nv_{'fma' if name == 'fmuladd' else name}f", kind, *values)
        return call_llvm(builder, f"llvm.{name}.{mangled(kind)}", kind, *values)

    return emit


def _unary(name: str) -> Any:
    return intrinsic(lambda _, x: lanewise(_math(name), x))


rint, sqrt, absolute = _unary("rint"), _unary("sqrt"), _unary("fabs")
truncate, round_down = _unary("trunc"), _unary("floor")
exact_exp, exact_log = _unary("exp"), _unary("log")  # through the maths library: right everywhere, but slow


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""
    return lanewise(_math("fmuladd"), a, b, c)


def _choose(comparison: str, a: Any, b: Any) -> Any:
    item = element(common_type([a, b]))
    compare = "fcmp_ordered" if isinstance(item, types.Float) else "icmp_signed" if item.signed else "icmp_unsigned"

    def emit(builder: Any, x: Any, y: Any) -> Any:
        return builder.select(getattr(builder, compare)(comparison, x, y), x, y)

    return lanewise(emit, a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """With a NaN on either side the result is `b`, so put the value second and the limit first."""
    return _choose(">", a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """With a NaN on either side the result is `b`."""
    return _choose("<", a, b)


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    common = common_type([a, b])
    common = Lanes(element(common)) if isinstance(condition, Lanes) else common

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        choices = [coerce(context, builder, *pair, common) for pair in zip(values[1:], signature.args[1:])]
        return builder.select(values[0], *choices)

    return common(condition, a, b), generate


def _retyped(kind: Any, scalar: Any) -> Any:
    return ir.VectorType(scalar, LANES) if isinstance(kind, ir.VectorType) else scalar


@intrinsic
def bits_as_power_of_two(_: Any, shifted: Any) -> Any:
    """2**n, for a float32 whose lowest bits hold n + 127."""

    def emit(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, _retyped(value.type, ir.IntType(32)))
        return builder.bitcast(builder.shl(bits, constant(bits.type, 23)), value.type)

    return lanewise(emit, shifted)


@intrinsic
def binade(_: Any, x: Any) -> Any:
    """The largest power of two that is at most |x|, for a normal float32."""

    def emit(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, _retyped(value.type, ir.IntType(32)))
        return builder.bitcast(builder.and_(bits, constant(bits.type, 0x7F800000)), value.type)

    return lanewise(emit, x)


def _scramble(builder: Any, value: Any) -> Any:
    value = value if isinstance(value.type, ir.VectorType) else builder.trunc(value, ir.IntType(32))
    for shift, multiplier in zip((16, 15, 16), (*SCRAMBLE_MULTIPLIERS, 1)):
        value = builder.xor(value, builder.lshr(value, constant(value.type, shift)))
        value = builder.mul(value, constant(value.type, multiplier))
    return value


@intrinsic
def scramble(_: Any, counter: Any) -> Any:
    """Dropout's hash of the counter's lowest 32 bits."""
    return lanewise(_scramble, counter, result=types.int32)


@intrinsic
def chance(_: Any, counter: Any) -> Any:
    """The top 24 bits of that hash, as a number in [0, 1)."""

    def emit(builder: Any, value: Any) -> Any:
        bits = _scramble(builder, value)
        whole = builder.sitofp(builder.lshr(bits, constant(bits.type, 8)), _retyped(bits.type, ir.FloatType()))
        return builder.fmul(whole, constant(whole.type, 2.0**-24))

    return lanewise(emit, counter, result=types.float32)
