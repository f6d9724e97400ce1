"""Predictions as a CSV file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from scalegnn.files import atomic_file
from scalegnn.training.metrics import chunks
from scalegnn.training.tasks import probabilities


def _table(task: str, first: int, logits: np.ndarray) -> pa.Table:
    scores = probabilities(task, torch.from_numpy(logits)).numpy()
    if task == "multilabel":
        prediction = [" ".join(map(str, np.flatnonzero(row))) for row in logits > 0]
    else:
        prediction = scores[:, 0] if task == "regression" else scores.argmax(1)  # type: ignore[assignment]
    columns = {"id": np.arange(first, first + len(scores)), "prediction": prediction}
    return pa.table(columns | {f"score_{k}": column for k, column in enumerate(scores.T.copy())})


def write_predictions(path: Path, task: str, logits: np.ndarray) -> None:
    """One row a node: `id`, `prediction`, then a score for each class or target."""
    # No cell holds a comma or a quote, and Arrow would quote the header.
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with atomic_file(path) as partial, open(partial, "wb") as file:
        for rows in chunks(logits):
            table = _table(task, rows.start, logits[rows])
            if rows.start == 0:
                file.write(",".join(table.column_names).encode() + b"\n")
            pyarrow.csv.write_csv(table, file, options)
