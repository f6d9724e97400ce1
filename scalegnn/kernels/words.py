"""Eight bytes of text at a time, on a little-endian machine. The caller makes sure that all eight are there."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from scalegnn.kernels.jit import inline

_ONES, _TOPS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(64).as_pointer())


@intrinsic
def load_word(typing_context: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return types.uint64(array, types.int64), emit


@intrinsic
def store_word(typing_context: Any, array: Any, at: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.uint64), emit


@inline
def marks_of(word: np.uint64, byte: int) -> np.uint64:
    """The lowest set bit is the top bit of the first such byte; 0 if there is none."""
    other = word ^ (_ONES * np.uint64(byte))
    return (other - _ONES) & ~other & _TOPS
