"""Numba's type for a run of floats in vector registers, and the LLVM code that its intrinsics share."""

from collections.abc import Iterable

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.extending import models, register_model

# The floats in a cache line. A wider vector is a multiple of this.
LINE = 16
WORD, BITS = ir.IntType(32), ir.IntType(64)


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


def parts_of(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(vector, number) for number in range(vector.type.count)]


def joined(builder: ir.IRBuilder, parts: Iterable[ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, list(parts))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [one.type for one in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def address_of(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, at: ir.Value
) -> ir.Value:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def pointers_to(builder: ir.IRBuilder, address: ir.Value, vector: Vector, element: ir.Type) -> list[ir.Value]:
    """To each part of a vector that starts at `address`."""
    kind = ir.VectorType(element, vector.part_width).as_pointer()
    return [builder.bitcast(builder.gep(address, [BITS(start)]), kind) for start in vector.starts]


def splat(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, width), None), value, WORD(0))
    return builder.shuffle_vector(single, single, ir.Constant(ir.VectorType(WORD, width), None))
