"""Explicit SIMD for kernels: a run of floats that lives in vector registers.

Numba vectorises a loop, but cannot keep a row of sums in registers from one pass of it to the next.
Offsets count elements from the start of a C-ordered array, and are not checked.
"""

from llvmlite import ir
from numba.core import config, types
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from scalegnn.kernels.jit import Intrinsic
from scalegnn.kernels.vectors import BITS, WORD, Vector, address_of, call, joined, parts_of, pointers_to, splat


def _features() -> set[str]:
    """Those that Numba compiles for: this CPU's, unless its environment variables say otherwise."""
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return {name[1:] for name in listed.split(",") if name.startswith("+")}


CPU_FEATURES = _features()
# The floats in one vector register of an x86 CPU with FMA; 0 on any other.
REGISTER_FLOATS = (16 if "avx512f" in CPU_FEATURES else 8) if {"avx2", "fma", "f16c"} <= CPU_FEATURES else 0


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, vector: Vector) -> list[ir.Value]:
    """For each part, which of its lanes are among the vector's first `count`."""
    limit = splat(builder, builder.trunc(count, WORD), vector.part_width)
    numbers = (limit.type(list(range(start, start + vector.part_width))) for start in vector.starts)
    return [builder.icmp_signed("<", part, limit) for part in numbers]


@intrinsic(prefer_literal=True)
def zeros(typing: Context, width: types.IntegerLiteral) -> Intrinsic:
    """A vector of `width` floats, which must be a constant."""
    vector = Vector(width.literal_value)
    return vector(width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def width_of(typing: Context, vector: Vector) -> Intrinsic:
    return types.int64(vector), lambda context, *_: context.get_constant(types.int64, vector.width)


def _widened(builder: ir.IRBuilder, codes: ir.Value, dtype: types.Type, width: int) -> ir.Value:
    floats, words = ir.VectorType(ir.FloatType(), width), ir.VectorType(ir.IntType(32), width)
    if dtype in (types.float32, types.uint32):
        return builder.bitcast(codes, floats)
    if dtype == types.int8:
        return builder.sitofp(codes, floats)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(codes, words), words([16] * width)), floats)
    if REGISTER_FLOATS:
        return builder.fpext(builder.bitcast(codes, ir.VectorType(ir.HalfType(), width)), floats)
    # Without F16C, LLVM would call a library that is not linked. For finite values, moving the bits is exact.
    moved = builder.and_(builder.shl(builder.sext(codes, words), words([13] * width)), words([-0x70000001] * width))
    return builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * width))


@intrinsic
def load(typing: Context, like: Vector, array: types.Array, offset: types.Integer) -> Intrinsic:
    """A vector as wide as `like`, from float32 or from the codes of `narrow`. From uint32 it takes the bits."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        element = context.get_data_type(array.dtype)
        pointers = pointers_to(builder, address_of(context, builder, array, *arguments[1:]), like, element)
        parts = (builder.load(pointer, align=context.get_abi_sizeof(element)) for pointer in pointers)
        return joined(builder, (_widened(builder, part, array.dtype, like.part_width) for part in parts))

    return like(like, array, types.int64), emit


@intrinsic
def store(typing: Context, array: types.Array, offset: types.Integer, vector: Vector) -> Intrinsic:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointers = pointers_to(builder, address_of(context, builder, array, *arguments[:2]), vector, ir.FloatType())
        for part, pointer in zip(parts_of(builder, arguments[2]), pointers, strict=True):
            builder.store(part, pointer, align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector), emit


@intrinsic
def load_first(
    typing: Context, like: Vector, array: types.Array, offset: types.Integer, count: types.Integer
) -> Intrinsic:
    """Like `load` from float32, but it reads at most `count` floats. The rest are zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointers = pointers_to(builder, address_of(context, builder, array, *arguments[1:3]), like, ir.FloatType())
        kind, name = ir.VectorType(ir.FloatType(), like.part_width), f"llvm.masked.load.v{like.part_width}f32.p0"
        places = zip(pointers, _first_lanes(builder, arguments[3], like), strict=True)
        return joined(builder, (call(builder, name, kind, at, WORD(4), lanes, kind(None)) for at, lanes in places))

    return like(like, array, types.int64, types.int64), emit


@intrinsic
def store_first(
    typing: Context, array: types.Array, offset: types.Integer, vector: Vector, count: types.Integer
) -> Intrinsic:
    """Like `store`, but it writes at most `count` floats."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointers = pointers_to(builder, address_of(context, builder, array, *arguments[:2]), vector, ir.FloatType())
        parts, name = parts_of(builder, arguments[2]), f"llvm.masked.store.v{vector.part_width}f32.p0"
        for part, pointer, lanes in zip(parts, pointers, _first_lanes(builder, arguments[3], vector), strict=True):
            call(builder, name, ir.VoidType(), part, pointer, WORD(4), lanes)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector, types.int64), emit


@intrinsic
def add_scaled(typing: Context, total: Vector, vector: Vector, array: types.Array, offset: types.Integer) -> Intrinsic:
    """total + vector * array[offset]"""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        scale = splat(builder, builder.load(address_of(context, builder, array, *arguments[2:])), total.part_width)
        parts = zip(parts_of(builder, arguments[0]), parts_of(builder, arguments[1]), strict=True)
        name = f"llvm.fmuladd.v{total.part_width}f32"
        return joined(builder, (call(builder, name, sums.type, scale, part, sums) for sums, part in parts))

    return total(total, vector, array, types.int64), emit


@intrinsic
def nonzero_bits(typing: Context, vector: Vector) -> Intrinsic:
    """A uint64 with bit i set if lane i is not zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        bits = BITS(0)
        for start, part in zip(vector.starts, parts_of(builder, arguments[0]), strict=True):
            lanes = builder.bitcast(builder.fcmp_unordered("!=", part, part.type(None)), ir.IntType(vector.part_width))
            bits = builder.or_(bits, builder.shl(builder.zext(lanes, BITS), BITS(start)))
        return bits

    return types.uint64(vector), emit


@intrinsic
def bits_at_most(typing: Context, array: types.Array, offset: types.Integer, limit: types.Integer) -> Intrinsic:
    """A uint64 with bit i set if array[offset + i] <= limit, for 64 elements of uint32."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointer = builder.bitcast(
            address_of(context, builder, array, *arguments[:2]), ir.VectorType(WORD, 64).as_pointer()
        )
        lanes = builder.icmp_unsigned("<=", builder.load(pointer, align=4), splat(builder, arguments[2], 64))
        return builder.bitcast(lanes, BITS)

    return types.uint64(array, types.int64, types.uint32), emit


@intrinsic
def only_lanes(typing: Context, vector: Vector, bits: types.Integer) -> Intrinsic:
    """The vector, with zeros in the lanes whose bits are not set."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        def kept(start: int, part: ir.Value) -> ir.Value:
            own = builder.trunc(builder.lshr(arguments[1], BITS(start)), ir.IntType(vector.part_width))
            lanes = builder.bitcast(own, ir.VectorType(ir.IntType(1), vector.part_width))
            return builder.select(lanes, part, part.type(None))

        return joined(builder, map(kept, vector.starts, parts_of(builder, arguments[0])))

    return vector(vector, types.uint64), emit


@intrinsic
def lowest_bit(typing: Context, bits: types.Integer) -> Intrinsic:
    """The position of the lowest set bit of a non-zero uint64."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.uint64), emit


@intrinsic
def bit_count(typing: Context, bits: types.Integer) -> Intrinsic:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
