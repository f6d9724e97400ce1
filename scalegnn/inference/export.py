"""Predictions as a CSV or Parquet file, written a chunk of rows at a time."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch

from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, PathLike, atomic_file
from scalegnn.inference.predictor import Predictor
from scalegnn.tasks.nodes import probabilities
from scalegnn.urls import is_url

_VALUES_AT_ONCE = 1 << 21
_FORMULA, _NUMBER = r"^\s*[-=+@]|^[\t\r]", r"^-\d+(\.\d+)?$"


def check_format(path: PathLike) -> None:
    if is_url(path) or Path(path).suffix.lower() not in ("", ".csv", ".txt", ".parquet", ".pq"):
        raise OptionError(f"Predictions go to a local .csv or .parquet file, and {path} is neither.")


def _inert(column: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not pa.types.is_string(column.type) and not pa.types.is_large_string(column.type):
        return column
    runs = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(runs, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _names(given: Sequence[str] | None, count: int) -> list[str]:
    """A class whose name is empty or shared goes by its number."""
    names = [*(given or ()), *[""] * count][:count]
    names = [name or str(k) for k, name in enumerate(names)]
    return names if len(set(names)) == count else [str(k) for k in range(count)]


def _class_type(encoding: JsonObject | None, names: Sequence[str] | None) -> str | None:
    """The type that the table of nodes held the classes in, if that was not text and the model's classes fit it."""
    kind = (encoding or {}).get("class_type")
    pattern = {"int64": r"-?\d+", "bool": "false|true"}.get(str(kind))
    return kind if pattern and names and all(re.fullmatch(pattern, name) for name in names) else None


def _predictions(task: str, scores: np.ndarray, names: list[str], is_named: bool) -> pa.Array:
    if task == "regression":
        return scores[:, 0]
    if task != "multilabel":
        return pa.array(names).take(scores.argmax(1)) if is_named else scores.argmax(1)
    offsets = np.r_[0, np.cumsum((scores > 0.5).sum(1))].astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, pa.array(names).take(np.nonzero(scores > 0.5)[1])), "|")


def _tables(
    ids: pa.Array, task: str, logits: np.ndarray, names: Sequence[str] | None, hidden: np.ndarray
) -> Iterator[pa.Table]:
    step = max(1, _VALUES_AT_ONCE // (logits.shape[1] + hidden.shape[1]))
    for rows in (slice(start, start + step) for start in range(0, max(1, len(logits)), step)):
        scores = probabilities(task, torch.from_numpy(logits[rows])).numpy()
        classes = _names(names, scores.shape[1])
        columns = {"id": ids[rows], "prediction": _predictions(task, scores, classes, bool(names))}
        columns |= {f"score_{name}": column for name, column in zip(classes, scores.T.copy(), strict=True)}
        yield pa.table(columns | {f"embedding_{k}": column for k, column in enumerate(hidden[rows].T.copy())})


def _write_csv(tables: Iterator[pa.Table], path: Path) -> None:
    with open(path, "wb") as file:
        for number, table in enumerate(tables):
            if number == 0:
                csv.writer(header := io.StringIO(), lineterminator="\n").writerow(table.column_names)
                file.write(header.getvalue().encode())
            texts = [_inert(column) for column in table.columns[:2]]
            # Arrow quotes all text or none. Other separators are quoted too, for spreadsheets that split at them.
            quotes = any(
                pc.any(pc.match_substring_regex(one.cast(pa.large_string()), r'[",;\t\r\n]|^[ #%]| $')).as_py()
                for one in texts
            )
            options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quotes else "none")
            pyarrow.csv.write_csv(pa.table([*texts, *table.columns[2:]], table.column_names), file, options)


def _write_parquet(tables: Iterator[pa.Table], path: Path) -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    with pq.ParquetWriter(path, first.schema, use_dictionary=["prediction"]) as writer:
        writer.write(first)
        for table in tables:
            writer.write(table)


def write_tables(path: Path, tables: Iterator[pa.Table]) -> None:
    """One or more chunks of a table, whose first two columns may hold text. The file appears whole or not at all."""
    with atomic_file(path) as partial:
        (_write_parquet if path.suffix.lower() in (".parquet", ".pq") else _write_csv)(tables, partial)


def write_predictions(
    path: Path,
    predictor: Predictor,
    nodes: np.ndarray | None,
    *,
    node_type: str | None = None,
    task: str,
    class_names: Sequence[str] | None,
    embeddings: bool,
    show: bool,
    writes: bool = True,
) -> int:
    """One row a node: `id`, `prediction`, a score for each class or target, then any embedding. Returns the rows."""
    hidden = predictor.embed_ids(nodes, show=show, node_type=node_type) if embeddings else None
    logits = predictor.predict_ids(nodes, None, show=show, node_type=node_type)
    graph = predictor.graph.of_type(node_type)
    if task != "regression" and predictor.returns.ending:
        logits = predictor.returns.logits(torch.from_numpy(logits), independent=task == "multilabel").numpy()
    ids = pa.array(np.arange(graph.num_nodes)) if graph.names is None else graph.names.typed()
    tables = _tables(
        ids if nodes is None else ids.take(nodes),
        task,
        logits,
        class_names,
        logits[:, :0] if hidden is None else hidden,
    )
    if task in ("multiclass", "binary") and (class_type := _class_type(predictor.graph.encoding, class_names)):
        tables = (table.set_column(1, "prediction", table["prediction"].cast(class_type)) for table in tables)
    if writes:
        write_tables(path, tables)
    return len(logits)
