"""Explicit SIMD in bf16. One instruction multiplies 16 pairs of numbers by 16 others, and adds both products of each
pair to a float. These intrinsics differ in where the two numbers of a pair come from. All need `HAS_FAST_BF16`.
"""

from llvmlite import binding, ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from scalegnn.kernels.jit import Intrinsic
from scalegnn.kernels.simd import CPU_FEATURES
from scalegnn.kernels.vectors import BITS, LINE, WORD, Vector, address_of, call, joined, parts_of, splat

# AMD's CPUs take no longer for that instruction than for one in float32. Intel's have it too, but they get their speed
# in bf16 from matrix units that these kernels do not use.
HAS_FAST_BF16 = (
    "avx512bf16" in CPU_FEATURES
    and binding.get_host_cpu_name().startswith("znver")
    and binding.llvm_version_info >= (16,)
)


class _Bfloat(ir.Type):
    """llvmlite lacks this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES, _CODES = ir.VectorType(_Bfloat(), 2 * LINE), ir.VectorType(ir.IntType(16), 2 * LINE)
# The shuffle that pairs up two registers is fast only if it takes four numbers in every eight, the first or the last.
_FIRST_FOURS = [lane // 4 * 8 + lane % 4 for lane in range(LINE)]
_LAST_FOURS = [place + 4 for place in _FIRST_FOURS]


def _rounded(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Two registers of floats as one of bf16."""
    return builder.bitcast(call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first), _CODES)


def _shuffled(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(order))(order))


def _add_pairs(builder: ir.IRBuilder, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    factors = builder.bitcast(left, _HALVES), builder.bitcast(right, _HALVES)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *factors)


@intrinsic
def paired(typing: Context, low: Vector, high: Vector) -> Intrinsic:
    """Each lane holds that lane of both vectors."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        order = [lane + half for lane in range(LINE) for half in (0, LINE)]
        rounded = [
            _rounded(builder, *both) for both in zip(*(parts_of(builder, one) for one in arguments), strict=True)
        ]
        floats = arguments[0].type.element
        return joined(builder, (builder.bitcast(_shuffled(builder, one, one, order), floats) for one in rounded))

    return low(low, high), emit


@intrinsic
def add_scaled_pairs(
    typing: Context, total: Vector, pairs: Vector, array: types.Array, offset: types.Integer
) -> Intrinsic:
    """total + pairs * array[offset], where the array is uint32 and holds pairs too."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        scale = splat(builder, builder.load(address_of(context, builder, array, *arguments[2:])), LINE)
        parts = zip(parts_of(builder, arguments[0]), parts_of(builder, arguments[1]), strict=True)
        return joined(builder, (_add_pairs(builder, sums, part, scale) for sums, part in parts))

    return total(total, pairs, array, types.int64), emit


def _registers(builder: ir.IRBuilder, address: ir.Value, vector: Vector) -> list[ir.Value]:
    """Pointers to the registers' worth of bf16 that a vector takes from `address` on."""
    return [builder.bitcast(builder.gep(address, [BITS(start)]), _CODES.as_pointer()) for start in vector.starts[::2]]


@intrinsic
def store_row(typing: Context, array: types.Array, offset: types.Integer, vector: Vector) -> Intrinsic:
    """Store a multiple of 32 floats in a uint16 array, in the order that `add_two_rows` takes."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        parts, order = parts_of(builder, arguments[2]), [(_FIRST_FOURS + _LAST_FOURS).index(k) for k in range(2 * LINE)]
        pointers = _registers(builder, address_of(context, builder, array, *arguments[:2]), vector)
        for first, second, pointer in zip(parts[::2], parts[1::2], pointers, strict=True):
            both = _rounded(builder, first, second)
            builder.store(_shuffled(builder, both, both, order), pointer, align=2)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector), emit


@intrinsic
def add_two_rows(
    typing: Context,
    total: Vector,
    rows: types.Array,
    first: types.Integer,
    a: types.Float,
    second: types.Integer,
    b: types.Float,
) -> Intrinsic:
    """total + a * (the row at offset `first`) + b * (the row at offset `second`)"""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        low, high = (builder.add(builder.bitcast(one, WORD), WORD(0x8000)) for one in arguments[3::2])  # to round them
        scale = splat(builder, builder.or_(builder.lshr(low, WORD(16)), builder.and_(high, WORD(-0x10000))), LINE)
        addresses = (address_of(context, builder, rows, arguments[1], offset) for offset in arguments[2::2])
        pairs = []
        for pointers in zip(*(_registers(builder, address, total) for address in addresses), strict=True):
            one, other = (builder.load(pointer, align=2) for pointer in pointers)
            for places in (_FIRST_FOURS, _LAST_FOURS):
                pairs.append(_shuffled(builder, one, other, [k + side for k in places for side in (0, 2 * LINE)]))
        parts = zip(parts_of(builder, arguments[0]), pairs, strict=True)
        return joined(builder, (_add_pairs(builder, sums, part, scale) for sums, part in parts))

    return total(total, rows, types.int64, types.float32, types.int64, types.float32), emit
