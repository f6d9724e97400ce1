"""Explicit SIMD for kernels: a run of floats that lives in vector registers.

Numba vectorises a loop, but cannot keep a row of sums in registers from one pass of it to the next.
Offsets count elements from the start of a C-ordered array, and are not checked.
"""

from collections.abc import Iterable
from contextlib import suppress

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from scalegnn.kernels.jit import Intrinsic


def _features() -> set[str]:
    """Those of the CPU that kernels are compiled for."""
    with suppress(RuntimeError):
        if not config.CPU_NAME:
            return {name for name, is_there in binding.get_host_cpu_features().items() if is_there}
    return set()


_FEATURES = _features()
# The floats in one vector register of an x86 CPU with FMA; 0 on any other.
REGISTER_FLOATS = (16 if "avx512f" in _FEATURES else 8) if {"avx2", "fma", "f16c"} <= _FEATURES else 0
# Whether one instruction multiplies 32 bf16 numbers in the time that another takes for 16 floats. Intel's CPUs have
# that instruction too, but get their speed in bf16 from their matrix units, which these kernels do not use.
HAS_FAST_BF16 = (
    "avx512bf16" in _FEATURES and binding.get_host_cpu_name().startswith("znver") and binding.llvm_version_info >= (16,)
)
# The floats in a cache line. A wider vector is a multiple of this.
LINE = 16

_WORD, _BITS = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width, self.part_width = width, min(width, LINE)
        super().__init__(f"Vector({width})")

    @property
    def starts(self) -> range:
        """Of its parts. It is held in parts because LLVM spills a vector whose width is no power of two."""
        return range(0, self.width, self.part_width)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Vector) -> None:
        super().__init__(manager, kind, ir.ArrayType(ir.VectorType(ir.FloatType(), kind.part_width), len(kind.starts)))


def _parts(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(vector, number) for number in range(vector.type.count)]


def _whole(builder: ir.IRBuilder, parts: Iterable[ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, list(parts))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [one.type for one in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _address(context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, at: ir.Value) -> ir.Value:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def _pointers(builder: ir.IRBuilder, address: ir.Value, vector: Vector, element: ir.Type) -> list[ir.Value]:
    """To each part of a vector that starts at `address`."""
    kind = ir.VectorType(element, vector.part_width).as_pointer()
    return [builder.bitcast(builder.gep(address, [_BITS(start)]), kind) for start in vector.starts]


def _splat(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, width), None), value, _WORD(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(_WORD, width), None))


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, vector: Vector) -> list[ir.Value]:
    """For each part, which of its lanes are among the vector's first `count`."""
    limit = _splat(builder, builder.trunc(count, _WORD), vector.part_width)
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
    """A vector as wide as `like`, from float32 or from the codes of `narrow`. From uint32 it takes bf16 pairs."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        element = context.get_data_type(array.dtype)
        pointers = _pointers(builder, _address(context, builder, array, *arguments[1:]), like, element)
        parts = (builder.load(pointer, align=context.get_abi_sizeof(element)) for pointer in pointers)
        return _whole(builder, (_widened(builder, part, array.dtype, like.part_width) for part in parts))

    return like(like, array, types.int64), emit


@intrinsic
def store(typing: Context, array: types.Array, offset: types.Integer, vector: Vector) -> Intrinsic:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointers = _pointers(builder, _address(context, builder, array, *arguments[:2]), vector, ir.FloatType())
        for part, pointer in zip(_parts(builder, arguments[2]), pointers, strict=True):
            builder.store(part, pointer, align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector), emit


@intrinsic
def load_first(
    typing: Context, like: Vector, array: types.Array, offset: types.Integer, count: types.Integer
) -> Intrinsic:
    """Like `load` from float32, but it reads at most `count` floats. The rest are zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointers = _pointers(builder, _address(context, builder, array, *arguments[1:3]), like, ir.FloatType())
        kind, name = ir.VectorType(ir.FloatType(), like.part_width), f"llvm.masked.load.v{like.part_width}f32.p0"
        places = zip(pointers, _first_lanes(builder, arguments[3], like), strict=True)
        return _whole(builder, (_call(builder, name, kind, at, _WORD(4), lanes, kind(None)) for at, lanes in places))

    return like(like, array, types.int64, types.int64), emit


@intrinsic
def store_first(
    typing: Context, array: types.Array, offset: types.Integer, vector: Vector, count: types.Integer
) -> Intrinsic:
    """Like `store`, but it writes at most `count` floats."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointers = _pointers(builder, _address(context, builder, array, *arguments[:2]), vector, ir.FloatType())
        parts, name = _parts(builder, arguments[2]), f"llvm.masked.store.v{vector.part_width}f32.p0"
        for part, pointer, lanes in zip(parts, pointers, _first_lanes(builder, arguments[3], vector), strict=True):
            _call(builder, name, ir.VoidType(), part, pointer, _WORD(4), lanes)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector, types.int64), emit


@intrinsic
def add_scaled(typing: Context, total: Vector, vector: Vector, array: types.Array, offset: types.Integer) -> Intrinsic:
    """total + vector * array[offset]. If the array is uint32, both factors are bf16 pairs, and both products count."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        scale = _splat(builder, builder.load(_address(context, builder, array, *arguments[2:])), total.part_width)

        def step(sums: ir.Value, part: ir.Value) -> ir.Value:
            if array.dtype == types.float32:
                return _call(builder, f"llvm.fmuladd.v{total.part_width}f32", sums.type, scale, part, sums)
            pairs = (builder.bitcast(one, ir.VectorType(_Bfloat(), 2 * LINE)) for one in (part, scale))
            return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)

        return _whole(builder, map(step, _parts(builder, arguments[0]), _parts(builder, arguments[1])))

    return total(total, vector, array, types.int64), emit


class _Bfloat(ir.Type):
    """llvmlite lacks this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


@intrinsic
def bf16_pairs(typing: Context, low: Vector, high: Vector) -> Intrinsic:
    """Each lane holds that lane of both vectors, rounded to bf16. It needs `HAS_FAST_BF16`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        halves = ir.VectorType(_Bfloat(), 2 * LINE)
        order = ir.VectorType(_WORD, 2 * LINE)([lane + half for lane in range(LINE) for half in (0, LINE)])

        def paired(first: ir.Value, second: ir.Value) -> ir.Value:
            both = _call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, second, first)
            return builder.bitcast(builder.shuffle_vector(both, both, order), first.type)

        return _whole(builder, map(paired, _parts(builder, arguments[0]), _parts(builder, arguments[1])))

    return low(low, high), emit


@intrinsic
def nonzero_bits(typing: Context, vector: Vector) -> Intrinsic:
    """A uint64 with bit i set if lane i is not zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        bits = _BITS(0)
        for start, part in zip(vector.starts, _parts(builder, arguments[0]), strict=True):
            lanes = builder.bitcast(builder.fcmp_unordered("!=", part, part.type(None)), ir.IntType(vector.part_width))
            bits = builder.or_(bits, builder.shl(builder.zext(lanes, _BITS), _BITS(start)))
        return bits

    return types.uint64(vector), emit


@intrinsic
def bits_at_most(typing: Context, array: types.Array, offset: types.Integer, limit: types.Integer) -> Intrinsic:
    """A uint64 with bit i set if array[offset + i] <= limit, for 64 elements of uint32."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        pointer = builder.bitcast(
            _address(context, builder, array, *arguments[:2]), ir.VectorType(_WORD, 64).as_pointer()
        )
        lanes = builder.icmp_unsigned("<=", builder.load(pointer, align=4), _splat(builder, arguments[2], 64))
        return builder.bitcast(lanes, _BITS)

    return types.uint64(array, types.int64, types.uint32), emit


@intrinsic
def only_lanes(typing: Context, vector: Vector, bits: types.Integer) -> Intrinsic:
    """The vector, with zeros in the lanes whose bits are not set."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        def kept(start: int, part: ir.Value) -> ir.Value:
            own = builder.trunc(builder.lshr(arguments[1], _BITS(start)), ir.IntType(vector.part_width))
            lanes = builder.bitcast(own, ir.VectorType(ir.IntType(1), vector.part_width))
            return builder.select(lanes, part, part.type(None))

        return _whole(builder, map(kept, vector.starts, _parts(builder, arguments[0])))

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
