"""Splits under a user's own ids: from a column, from files, or drawn."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalegnn.datasets.tables.cells import MISSING, Cells, is_text, mask
from scalegnn.datasets.tables.ids import id_table, nodes_of, read_nodes
from scalegnn.errors import DataError, OptionError
from scalegnn.files import PathLike
from scalegnn.graph.labels import Labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.splits import KEYS, PARTS, Split, check_split

_WORDS = {word: part for word, part in KEYS.items() if "_" not in word} | {"dev": "valid"}


def _parts(cells: Cells) -> pa.Array:
    """Each row's place in `_WORDS`; null for a gap or another word."""
    return pc.index_in(pc.utf8_lower(cells.texts()), pa.array(list(_WORDS), pa.large_string()))


def is_split_column(cells: Cells) -> bool:
    """Whether any cell says train, valid or test. Then the others must too."""
    return is_text(cells.values.type) and _parts(cells).null_count < len(cells.values)


def parts_in(cells: Cells) -> np.ndarray:
    """Each row's place in PARTS, or -1 for a gap."""
    places = _parts(cells)
    cells.refuse(mask(pc.and_(places.is_null(), cells.values.is_valid())), "is not train, valid or test.")
    return np.array([*map(PARTS.index, _WORDS.values()), -1], np.int8)[places.fill_null(-1).to_numpy()]


def from_column(cells: Cells, nodes: np.ndarray, count: int) -> Split:
    """A row with a gap is in no part."""
    part_of = parts_in(cells)
    split = {part: np.sort(nodes[part_of == k]) for k, part in enumerate(PARTS)}
    check_split(split, count, f"Column {cells.name!r}")
    return split


def from_files(given: PathLike | Mapping[str, PathLike | Iterable[object]], names: NodeNames) -> Split:
    """A folder with a list of ids for each part; a dict of such files or lists; or one table of id and part."""
    count = len(names.offsets) - 1
    if not isinstance(given, Mapping):
        if not (path := Path(given).expanduser()).exists():
            raise OptionError(f"The split {given} is neither a column of the nodes nor a file.")
        if path.is_file():
            table, columns = id_table(path, names, "the split", 2)
            if len(columns) < 2:
                raise DataError(f"{table.name} needs a column of ids, and one that says train, valid or test.")
            return from_column(columns[1].with_gaps(MISSING), nodes_of(columns[0], names), count)
        given = {word: file for file in sorted(path.iterdir()) if (word := file.name.partition(".")[0].lower()) in KEYS}
    if not given or not set(given) <= set(KEYS):
        raise OptionError(f"A split needs lists of ids called train, valid and test, and has {list(given)}.")
    split = {part: np.empty(0, np.int64) for part in PARTS}
    for word, ids in given.items():
        nodes = read_nodes(ids, names) if isinstance(ids, str | os.PathLike) else nodes_of(listed(ids, word), names)
        split[KEYS[word]] = np.sort(nodes)
    check_split(split, count, "The split")
    return split


def listed(ids: Iterable[object], name: str) -> Cells:
    values = ids.tolist() if hasattr(ids, "tolist") else ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids)
    return Cells(pa.array([str(one) for one in values], pa.string()), name, lambda row: f"Item {row + 1}")


def stratified(labels: Labels, hashes: np.ndarray, seed: int) -> Split:
    """60/20/20 of each class, whose first node trains. It goes by the ids' `hashes`, and so not by the rows' order."""
    nodes = labels.labelled(np.arange(len(hashes)))
    classes = labels.read(nodes) if labels.has_classes else np.zeros(len(nodes), np.int64)
    draws = (hashes[nodes] ^ np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)) * np.uint64(0xBF58476D1CE4E5B9)
    order = np.lexsort((draws, classes))
    place = np.arange(len(nodes)) - np.searchsorted(classes[order], classes[order])
    part_of = np.array([0, 1, 0, 2, 0])[place % 5]
    return {part: np.sort(nodes[order[part_of == k]]) for k, part in enumerate(PARTS)}
