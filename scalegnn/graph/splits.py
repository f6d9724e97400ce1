"""Training, validation and test nodes."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.ids import as_array, select_nodes

PARTS = ("train", "valid", "test")
Split = dict[str, np.ndarray]

_SPELLINGS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}
_SUFFIXES = ("", "_mask", "_masks", "_idx", "_index")
KEYS = {name + suffix: part for part, names in _SPELLINGS.items() for name in names for suffix in _SUFFIXES}


def find_splits(arrays: Mapping[str, object], num_nodes: int, where: str) -> list[Split]:
    """The splits in `arrays`, under keys such as `train`, `val_mask` or `test_idx`; other keys are ignored.

    Each is a list of ids, a mask, or a matrix of masks with one row or column for each of several splits.
    """
    found: dict[str, list[np.ndarray]] = {}
    for key in filter(KEYS.__contains__, arrays):
        array = as_array(arrays[key])
        if "mask" in key and array.dtype != bool:
            if not np.isin(array, (0, 1)).all():
                raise DataError(f"{where}: {key} is a mask, so it may hold only 0 and 1.")
            array = array.astype(bool)
        columns = [array]
        if array.ndim == 2 and array.dtype == bool:
            columns = list(array.T if len(array) == num_nodes else array)
        found[KEYS[key]] = [select_nodes(column, num_nodes, f"{where}, {key}") for column in columns]
    counts = {len(columns) for columns in found.values()}
    if len(counts - {1}) > 1 or 0 in counts:
        raise DataError(f"{where}: the masks hold different numbers of splits: {sorted(counts)}.")
    # A part that is given once serves every split, as WikiCS's test mask does.
    splits = [
        {part: found[part][k % len(found[part])] if part in found else np.empty(0, np.int64) for part in PARTS}
        for k in range(max(counts, default=0))
    ]
    for split in splits:
        check_split(split, num_nodes, where)
    return splits


def check_split(split: Split, num_nodes: int, where: str) -> None:
    if not len(split["train"]):
        raise DataError(f"{where}: the train split is empty. Give it at least one node.")
    masks = {}
    for part, ids in split.items():
        masks[part] = np.zeros(num_nodes, bool)
        masks[part][ids] = True
        if np.count_nonzero(masks[part]) < len(ids):
            raise DataError(f"{where}: the {part} split lists node {np.bincount(ids).argmax()} more than once.")
    for one, other in combinations(PARTS, 2):
        if len(shared := np.flatnonzero(masks[one] & masks[other])):
            raise DataError(
                f"{where}: the {one} and {other} splits share {len(shared)} nodes, such as node {shared[0]}. "
                "Put each node in one split."
            )


def random_split(nodes: np.ndarray) -> Split:
    """60/20/20, the same on every machine: RandomState's stream is frozen, unlike Generator's."""
    shuffled = np.random.RandomState(0).permutation(nodes)
    pieces = np.split(shuffled, [round(0.6 * len(nodes)), round(0.8 * len(nodes))])
    return {part: np.sort(ids) for part, ids in zip(PARTS, pieces, strict=True)}
