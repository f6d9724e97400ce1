"""How kernels are compiled, and the machine instructions that Numba lacks."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload

# Sums may be reordered and fused so that they vectorise; NaN and infinity keep their meaning.
_SETTINGS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# An intrinsic returns its signature, and the function that emits its instructions.
Intrinsic = tuple[Signature, Callable[..., ir.Value]]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial function that releases the GIL, cached on disk where a folder can be written."""
    try:
        return numba.njit(cache=True, **_SETTINGS)(function)
    except RuntimeError:  # Numba found no writable cache folder
        return numba.njit(**_SETTINGS)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small function into the kernels that call it."""
    return numba.njit(forceinline=True, **_SETTINGS)(function)


def apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a hot loop as a function of its own. Inside a large kernel, its addresses would not stay in registers."""
    return numba.njit(**_SETTINGS)(function)


def by_dtype(argument: int, usual: Callable[..., Any], **others: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels, which is `usual` unless one of `others` is named for the dtype of that argument."""

    def chosen(*arguments: object) -> None:
        raise NotImplementedError("Only kernels call this.")

    @overload(chosen, strict=False, jit_options={"forceinline": True, **_SETTINGS})
    def choose(*arguments: types.Array) -> Callable[..., Any]:
        function = others.get(arguments[argument].dtype.name, usual)
        return lambda *arguments: function(*arguments)

    return chosen


@intrinsic
def element_bytes(typing: Context, array: Any) -> Intrinsic:
    """`array.itemsize`, as a constant that loops can be unrolled by."""
    return types.int64(array), lambda context, *_: context.get_constant(types.int64, array.dtype.bitwidth // 8)


@intrinsic
def prefetch(typing: Context, array: types.Array | types.Integer, offset: types.Integer) -> Intrinsic:
    """Start loading the cache line `offset` bytes into an array, or past an address. It never faults."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        if isinstance(array, types.Integer):
            start = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        else:
            start = builder.bitcast(context.make_array(array)(context, builder, arguments[0]).data, cgutils.voidptr_t)
        address = builder.gep(start, [arguments[1]])
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(2), word(1)])  # for reading, into L2, data
        return context.get_dummy_value()

    return types.void(array, types.int64), emit
