"""The task and the split that a user chose, in place of a source's own."""

import numbers
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from scalegnn.errors import OptionError
from scalegnn.graph.ids import as_array
from scalegnn.graph.labels import Labels, make_labels
from scalegnn.graph.names import NodeNames
from scalegnn.graph.splits import KEYS, Split, find_splits, random_split
from scalegnn.options import SourceOptions
from scalegnn.progress import say, warn

Annotations = tuple[Labels | None, list[Split]]


def annotate(
    found: Annotations, num_nodes: int, name: str, options: SourceOptions, names: NodeNames | None = None
) -> Annotations:
    """A source's labels and splits, with the user's task and split put in their place."""
    (labels, splits), split = found, options.split
    if labels is not None and options.task not in (None, labels.task):
        values, class_names = labels.values, labels.class_names
        if options.task == "regression" and labels.has_classes and class_names:
            values, class_names = _values_of_classes(labels, name), None
        labels = make_labels(values, num_nodes, name, task=options.task, class_names=class_names)
    if not splits and labels is not None and split in (None, 0, "0"):
        labelled = labels.labelled(np.arange(num_nodes))
        if len(labelled):
            say(f"{name} has no split: using a random 60/20/20 split of its {len(labelled):,} labelled nodes (seed 0).")
            return labels, [random_split(labelled)]
    if split is None:
        return labels, splits
    if isinstance(split, Mapping):
        if not split or not set(split) <= set(KEYS):
            raise OptionError(f"A split needs the keys train, valid and test, not {list(split)}.")
        if names is not None and any(as_array(ids).dtype.kind in "OUT" for ids in split.values()):
            from scalegnn.datasets.tables.splits import from_files

            return labels, [from_files(split, names)]
        return labels, find_splits(split, num_nodes, "split")
    if is_index(split):
        if not 0 <= int(split) < len(splits):
            raise OptionError(f"There is no split {split}: {name} has {len(splits)}, numbered from 0.")
        return labels, [splits[int(split)]]
    if not isinstance(split, str | os.PathLike):
        raise OptionError(f"A split is a file, an index or a dict, not a {type(split).__name__}.")
    if names is not None and Path(split).suffix.lower() != ".npz":
        from scalegnn.datasets.tables.splits import from_files

        return labels, [from_files(split, names)]
    from scalegnn.datasets.split_files import read_splits

    return labels, read_splits(Path(split).expanduser(), num_nodes)


def _values_of_classes(labels: Labels, name: str) -> np.ndarray:
    """Each node's class as the number that it is named for, or else as its position. NaN for no label."""
    assert labels.class_names is not None
    try:
        values = np.array(labels.class_names, np.float64)
    except ValueError:
        values = np.full(labels.width, np.nan)
    if not np.isfinite(values).all():
        values = np.arange(labels.width, dtype=np.float64)
        warn(
            f"The classes of {name} are not named by numbers, so regression fits their positions: 0 for "
            f"{labels.class_names[0]!r}, 1 for {labels.class_names[1]!r}, and so on."
        )
    return np.append(values, np.nan)[labels.read(np.arange(len(labels.values)))]


def keeps_split(options: SourceOptions) -> bool:
    return options.split is None or is_index(options.split)


def is_index(split: object) -> bool:
    return isinstance(split, numbers.Integral) or (isinstance(split, str) and split.removeprefix("-").isdecimal())
