"""Explicit SIMD for kernels: a run of floats that lives in vector registers.

Numba vectorises a loop, but cannot keep a row of sums in registers from one pass of it to the next.
Offsets count elements from the start of a C-ordered array, and are not checked.
"""

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from scalegnn.kernels.jit import Intrinsic


def _register_floats() -> int:
    """The floats in one vector register of an x86 CPU with FMA; 0 on any other."""
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:
        return 0
    if config.CPU_NAME or not all(map(features.get, ("avx2", "fma", "f16c"))):
        return 0
    return 16 if features.get("avx512f") else 8


REGISTER_FLOATS = _register_floats()


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.width))


def _address(context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, at: ir.Value) -> ir.Value:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def _splat(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    word = ir.IntType(32)
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, width), None), value, word(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(word, width), None))


@intrinsic(prefer_literal=True)
def zeros(typing: Context, width: types.IntegerLiteral) -> Intrinsic:
    """A vector of `width` floats, which must be a constant."""
    vector = Vector(width.literal_value)
    return vector(width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


def _widened(builder: ir.IRBuilder, codes: ir.Value, dtype: types.Type, width: int) -> ir.Value:
    floats, words = ir.VectorType(ir.FloatType(), width), ir.VectorType(ir.IntType(32), width)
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
    """A vector as wide as `like`, from float32 or from the codes of `narrow`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        address = _address(context, builder, array, *arguments[1:])
        element = context.get_data_type(array.dtype)
        pointer = builder.bitcast(address, ir.VectorType(element, like.width).as_pointer())
        vector = builder.load(pointer, align=context.get_abi_sizeof(element))
        return vector if array.dtype == types.float32 else _widened(builder, vector, array.dtype, like.width)

    return like(like, array, types.int64), emit


@intrinsic
def store(typing: Context, array: types.Array, offset: types.Integer, vector: Vector) -> Intrinsic:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        address = _address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector), emit


@intrinsic
def add_scaled(typing: Context, total: Vector, vector: Vector, array: types.Array, offset: types.Integer) -> Intrinsic:
    """total + vector * array[offset]"""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        scale = _splat(builder, builder.load(_address(context, builder, array, *arguments[2:])), total.width)
        kind = ir.FunctionType(scale.type, [scale.type] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{total.width}f32")
        return builder.call(function, [scale, arguments[1], arguments[0]])

    return total(total, vector, array, types.int64), emit


@intrinsic
def lowest_bit(typing: Context, bits: types.Integer) -> Intrinsic:
    """The position of the lowest set bit of a non-zero uint64."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.uint64), emit
