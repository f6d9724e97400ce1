"""Labels from columns: classes by name, several a node, or quantities."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalegnn.datasets.tables import limits
from scalegnn.datasets.tables.cells import Cells, is_text
from scalegnn.datasets.tables.encoders import holds_numbers
from scalegnn.graph.labels import Labels, make_labels

# More different whole numbers than this are taken for quantities.
_MOST_NUMBERED_CLASSES = 1000


def _classes(cells: Cells) -> tuple[list[str], np.ndarray]:
    """The names in order, by value if all are whole numbers; and each text's place among them, or -1."""
    texts = cells.texts()
    distinct = pc.unique(texts.drop_null())
    if len(distinct) > limits.CATEGORIES:
        raise cells.error(0, f"there are {len(distinct):,} different labels, and the limit is {limits.CATEGORIES:,}.")
    names = sorted(distinct.to_pylist())
    if all(name.removeprefix("-").isascii() and name.removeprefix("-").isdigit() and len(name) < 19 for name in names):
        names.sort(key=int)
    return names, pc.index_in(texts, pa.array(names, texts.type)).fill_null(-1).to_numpy().astype(np.int64)


def _matrix(counts: np.ndarray, items: Cells) -> np.ndarray | None:
    """Equally long lists of fractions, or of 0 and 1 with repeats, are targets by position and not names."""
    width = int(counts.max())
    if width < 2 or (counts[counts >= 0] != width).any() or items.share_of_numbers() < 1:
        return None
    numbers = items.numbers(".")
    if not (numbers % 1).any() and not np.isin(numbers, (0, 1)).all():
        return None
    out = np.full((len(counts), width), np.nan)
    out[counts >= 0] = numbers.reshape(-1, width)
    return out


def _one_column(
    cells: Cells, task: str | None, decimal: str | None, notes: list[str]
) -> tuple[np.ndarray, str | None, list[str]]:
    is_flag = pa.types.is_boolean(cells.values.type)
    if task == "regression" or (
        task is None and not is_flag and holds_numbers(cells) and cells.share_of_numbers() == 1
    ):
        numbers = cells.numbers(decimal)
        known = numbers[~np.isnan(numbers)]
        if task or (known % 1).any() or len(np.unique(known)) > _MOST_NUMBERED_CLASSES:
            return numbers, "regression", [cells.name]
        if len(np.unique(known)) > 2:
            notes.append("whole numbers are read as classes; for quantities, set the task to regression")
        if known.min(initial=0) == -1 and 0 in known:
            notes.append("-1 is read as no label; for a class, set the task")
            numbers = np.where(numbers == -1, np.nan, numbers)
        cells = (
            cells.with_values(pa.array(numbers, from_pandas=True)) if np.abs(known).max(initial=0) < 2**53 else cells
        )
    lists = None if task in ("multiclass", "binary") else cells.lists("|;," if task else "|;", always=bool(task))
    if lists is None:
        names, places = _classes(cells)
        if len({name.casefold() for name in names}) < len(names):
            notes.append("some classes differ only in case")
        return places, task or ("binary" if len(names) <= 2 else "multiclass"), names
    counts, items = lists
    if (matrix := _matrix(counts, items)) is not None:
        return matrix, task, []
    if is_text(cells.values.type):
        notes.append("cells are read as lists of labels; for one label each, set the task to multiclass")
    names, places = _classes(items)
    flags = np.zeros((len(counts), len(names)), np.float32)
    flags[np.repeat(np.arange(len(counts)), counts.clip(min=0))[places >= 0], places[places >= 0]] = 1
    flags[counts < 0] = np.nan
    return flags, "multilabel", names


def class_type(column: Cells, labels: Labels) -> str:
    """The type in which to write predicted classes: that of their column, which is "int64", "bool" or "string"."""
    kind, names = column.values.type, labels.class_names or ()
    if labels.has_classes and pa.types.is_boolean(kind) and set(names) == {"false", "true"}:
        return "bool"
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    are_integers = all(re.fullmatch(r"-?\d{1,19}", name) and abs(int(name)) < 2**63 for name in names)
    return "int64" if labels.has_classes and is_number and are_integers else "string"


def read_labels(
    columns: Sequence[Cells], nodes: int, task: str | None, decimal: str | None
) -> tuple[Labels, list[str]]:
    """And what was inferred. Nodes beyond the columns' rows have no label."""
    notes: list[str] = []
    if len(columns) == 1:
        values, task, names = _one_column(columns[0], task, decimal, notes)
    else:
        each = [one.numbers(decimal) if (booleans := one.booleans()) is None else booleans for one in columns]
        values, names = np.stack(each, axis=1), [one.name for one in columns]
    padding = [(0, nodes - len(values)), (0, 0)][: values.ndim]
    values = np.pad(values, padding, constant_values=np.nan if values.dtype.kind == "f" else -1)
    if task == "binary" and len(names) == 1:
        names.append("other")
    return make_labels(values, nodes, f"Column {columns[0].name!r}", task=task, class_names=names), notes
