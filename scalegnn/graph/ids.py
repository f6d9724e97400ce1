"""Node ids are checked here, where they enter: kernels do not check bounds."""

import numpy as np

from scalegnn.errors import DataError


def as_array(value: object) -> np.ndarray:
    """A NumPy view of a tensor, array or list; a copy only where it must be."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().to_dense()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    return np.asarray(value)


def check_ids(ids: np.ndarray, num_nodes: int, where: str) -> np.ndarray:
    """Return `ids` as integers if each is a node; `where` names their place for the error."""
    if ids.size == 0:
        return ids.astype(np.int64)
    if ids.dtype.kind not in "iuf":
        raise DataError(f"{where}: node ids must be whole numbers, not {ids.dtype} such as {ids.flat[0]}.")
    if ids.dtype.kind == "f" and (fractional := ids != np.floor(ids)).any():
        raise DataError(f"{where}: node ids must be whole numbers, not {ids[fractional][0]}.")
    for extreme in (ids.min(), ids.max()):
        if not 0 <= extreme < num_nodes:
            raise DataError(
                f"{where}: node id {extreme} is out of range. The graph has {num_nodes} nodes, "
                f"numbered 0 to {num_nodes - 1}."
            )
    return ids if ids.dtype in (np.int32, np.int64) else ids.astype(np.int64)


def check_offsets(offsets: np.ndarray, total: int, what: str) -> None:
    """Make sure that the offsets of a CSR matrix stay within its `total` entries."""
    if offsets[:1].tolist() != [0] or offsets[-1] != total or (offsets[1:] < offsets[:-1]).any():
        raise DataError(f"{what} do not rise from 0 to {total}.")


def select_nodes(nodes: object, num_nodes: int, where: str) -> np.ndarray:
    """The int64 ids that a list of ids or a boolean mask selects, in the order given."""
    array = np.atleast_1d(as_array(nodes))
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{where}: expected a list of node ids or a mask, not an array of shape {array.shape}.")
    # Old torch code has masks of bytes. As ids, that many zeros and ones would make no sense.
    if array.dtype == bool or (array.dtype == np.uint8 and len(array) == num_nodes > 2 and array.max() <= 1):
        if len(array) != num_nodes:
            raise DataError(f"{where}: the mask has {len(array)} entries, and the graph has {num_nodes} nodes.")
        return np.flatnonzero(array)
    return check_ids(array, num_nodes, where).astype(np.int64)
