"""Explicit SIMD for kernels: a run of floats that lives in vector registers.

Numba vectorises a loop, but cannot keep a row of sums in registers from one pass of it to the next.
Offsets count elements from the start of a C-ordered array, and are not checked.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, models, register_model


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


class _Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.width))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _splat(builder: Any, value: Any, width: int) -> Any:
    word = ir.IntType(32)
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, width), None), value, word(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(word, width), None))


@intrinsic(prefer_literal=True)
def zeros(typing_context: Any, width: Any) -> Any:
    """A vector of `width` floats, which must be a constant."""
    vector = _Vector(width.literal_value)
    return vector(width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


def _widened(builder: Any, codes: Any, dtype: Any, width: int) -> Any:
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
def load(typing_context: Any, like: Any, array: Any, offset: Any) -> Any:
    """A vector as wide as `like`, from float32 or from the codes of `narrow`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments[1:])
        kind = ir.VectorType(context.get_data_type(array.dtype), like.width)
        vector = builder.load(builder.bitcast(address, kind.as_pointer()), align=array.dtype.bitwidth // 8)
        return vector if array.dtype == types.float32 else _widened(builder, vector, array.dtype, like.width)

    return like(like, array, types.int64), emit


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector), emit


@intrinsic
def add_scaled(typing_context: Any, total: Any, vector: Any, array: Any, offset: Any) -> Any:
    """total + vector * array[offset]"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scale = _splat(builder, builder.load(_address(context, builder, array, *arguments[2:])), total.width)
        kind = ir.FunctionType(scale.type, [scale.type] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{total.width}f32")
        return builder.call(function, [scale, arguments[1], arguments[0]])

    return total(total, vector, array, types.int64), emit


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Any:
    """The position of the lowest set bit of a non-zero uint64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.uint64), emit
