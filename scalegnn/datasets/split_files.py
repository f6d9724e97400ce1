"""Splits kept apart from their graph: a .npz file, or a folder of id lists as OGB has."""

from pathlib import Path

import numpy as np

from scalegnn.datasets.npz_file import NpzFile
from scalegnn.datasets.numeric_csv import find_csv, read_all
from scalegnn.errors import DataError
from scalegnn.graph.splits import KEYS, Split, find_splits


def read_splits(path: Path, num_nodes: int) -> list[Split]:
    if not path.exists():
        raise DataError(f"The split file {path} does not exist.")
    if path.is_dir():
        files = {key: file for key in KEYS if (file := find_csv(path, key))}
        splits = find_splits({key: read_all(file, np.int64, 1) for key, file in files.items()}, num_nodes, str(path))
    else:
        splits = find_splits(NpzFile(path), num_nodes, str(path)) if path.suffix.lower() == ".npz" else []
    if not splits:
        raise DataError(
            f"{path} holds no split. A split is a .npz file with the arrays train, valid and test (ids or "
            "masks), or a folder with train.csv, valid.csv and test.csv (an id a line). Pickles are not read."
        )
    return splits
