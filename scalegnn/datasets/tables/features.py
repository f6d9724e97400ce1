"""The features of an imported graph: from columns, from an array, or from its structure."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from scalegnn.datasets.npz_file import NpzFile
from scalegnn.datasets.tables import limits, prose, text_models
from scalegnn.datasets.tables.cells import Cells
from scalegnn.datasets.tables.column_names import is_index
from scalegnn.datasets.tables.encoders import (
    ColumnEncoder,
    Encoder,
    Moments,
    Part,
    Unusable,
    fit_numbers,
    fit_words,
    joined,
    kind_of,
)
from scalegnn.datasets.tables.ids import text_hashes
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.datasets.tables.text_models import Embedded, TextModel
from scalegnn.datasets.tables.tfidf import Tfidf, fit_tfidf
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.arrays import scratch_array
from scalegnn.graph.features import Rows, checked_rows
from scalegnn.graph.ids import as_array
from scalegnn.graph.topology import Topology
from scalegnn.kernels import products
from scalegnn.kernels.csr import count_ids
from scalegnn.kernels.structure import neighbour_profile
from scalegnn.progress import Progress

if TYPE_CHECKING:
    import scipy.sparse
    import torch

_VALUES_AT_ONCE = 1 << 23
_PROFILE, _POSITIONS, _HOPS = 6, 32, 3
_Matrix: TypeAlias = "np.ndarray | torch.Tensor | scipy.sparse.csr_matrix"


def _matrix_in_npz(path: Path) -> _Matrix:
    """What SciPy's save_npz wrote, or the only array of NumPy's savez."""
    import scipy.sparse

    if "format" not in (file := NpzFile(path)):
        if len(file) != 1:
            raise DataError(f"{path} must hold one matrix of features, and has: {', '.join(file) or 'none'}.")
        if (array := file[next(iter(file))]).dtype.kind not in "biuf":
            raise DataError(f"{path} holds {array.dtype} values, and features are numbers.")
        return array
    try:
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # the compressed formats check their indices only when asked
            matrix.check_format(full_check=True)
    except Exception as error:  # SciPy passes on whatever the archive and its constructors raise
        raise DataError(f"{path} is not a readable SciPy matrix ({error}). Save it again with save_npz.") from error
    return matrix


def feature_array(given: object) -> "_Matrix | None":
    """The matrix that the option `features` is or names; None if it names columns or a table."""
    if isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(".npy"):
        try:
            given = np.load(Path(given).expanduser(), mmap_mode="r", allow_pickle=False)
        except Exception as error:  # NumPy's parser of headers raises many kinds
            raise DataError(f"{given} is not a readable .npy file of numbers ({error}).") from error
    if isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(".npz"):
        given = _matrix_in_npz(Path(given).expanduser())
    if not hasattr(given, "shape") or getattr(getattr(given, "dtype", None), "kind", "f") in "OU":
        return None
    if len(given.shape) not in (1, 2) or np.prod(given.shape[1:]) > limits.FEATURES:
        raise DataError(
            f"Features have a row a node, of up to {limits.FEATURES:,} numbers, not the shape {list(given.shape)}."
        )
    return given.tocsr() if hasattr(given, "tocsr") else given


def array_chunks(array: _Matrix, nodes: int) -> Iterator[np.ndarray]:
    """They are taken as they are. Nodes beyond its rows get zeros."""
    step = max(1, _VALUES_AT_ONCE // max(1, int(np.prod(array.shape[1:]))))
    for start in range(0, nodes, step):
        rows = array[start : start + step]
        rows = checked_rows(rows.toarray() if hasattr(rows, "toarray") else as_array(rows), "The features", start)
        yield np.pad(rows, ((0, min(step, nodes - start) - len(rows)), (0, 0)))


class Columns:
    """The columns that become features, and why the others do not."""

    def __init__(self, nodes: NodeTable, decimal: str | None) -> None:
        if decimal is None:  # a column whose numbers could be read both ways follows the others
            others = [column for column in range(len(nodes.names)) if column != nodes.id_column]
            marks = {mark for column in others for mark in nodes.first_cells(column).decimal_marks()}
            decimal = marks.pop() if len(marks) == 1 else None
        self.nodes, self.decimal = nodes, decimal
        self.encoders: dict[int, ColumnEncoder] = {}
        self.text_model: TextModel | None = None  # the one that the `Embedded` among them name
        self.left_out: dict[str, str] = {}

    def _chunks(self, column: int, width: int) -> Iterator[Cells]:
        step = max(1, _VALUES_AT_ONCE // width)
        return (self.nodes.cells(column, start, start + step) for start in range(0, len(self.nodes), step))

    def _kind(self, column: int) -> tuple[str, int | None]:
        """Long cells are judged by the first rows alone, so that a column of vectors is never held whole."""
        some = self.nodes.first_cells(column)
        is_long = some.values.nbytes > 64 * len(some.values)
        return kind_of(some if is_long or len(some.values) == len(self.nodes) else self.nodes.cells(column))

    def fit(self, columns: Sequence[int], is_training: np.ndarray, *, are_asked: bool) -> None:
        for column in columns:
            name = self.nodes.names[column]
            try:
                if is_index(name) and not are_asked:
                    raise Unusable("it has no name")
                self.nodes.table.column(name)  # two of one name could not be told apart later
                kind, width = self._kind(column)
                if "%" in kind:
                    dates = (cells.days(kind) for cells in self._chunks(column, 1))
                    self.encoders[column] = replace(fit_numbers(dates, name, None, is_training, None), date_form=kind)
                elif kind in ("number", "vector"):
                    chunks = self._chunks(column, width or 1)
                    self.encoders[column] = fit_numbers(chunks, name, width, is_training, self.decimal)
                else:
                    self.encoders[column] = fit_words(self.nodes.cells(column), kind, is_asked=are_asked)
            except DataError as error:
                raise error if are_asked else DataError(f"{error} Or choose the columns with --features.") from None
            except Unusable as reason:
                if are_asked:
                    raise OptionError(
                        f"{self.nodes.table.name}: column {name!r} makes no feature, since {reason}"
                        f"{prose.hint(self.nodes, column)}."
                    ) from None
                self.left_out[name or f"column {column + 1}"] = str(reason)
            self._check_width(name)

    def fit_text(self, columns: Sequence[int], vocabulary: int, *, show: bool) -> None:
        for column in columns:
            name = self.nodes.names[column]
            self.nodes.table.column(name)  # as in `fit`
            if self.text_model is not None:
                self.encoders[column] = self.text_model.encoder(name)
            else:
                self.encoders[column] = fit_tfidf(name, prose.read(self.nodes, column, show=show), vocabulary)
            if not self.encoders[column].width:
                raise DataError(f"{self.nodes.table.name}: column {name!r} holds no word. Leave it out of --text.")
            self._check_width(name)

    def _check_width(self, name: str) -> None:
        if self.width > limits.FEATURES:
            raise DataError(f"With column {name!r} there are over {limits.FEATURES:,} features, which is the limit.")

    @property
    def width(self) -> int:
        return sum(one.width for one in self.encoders.values())

    def _encoded(self, encoder: ColumnEncoder, cells: Cells) -> Part:
        if isinstance(encoder, Tfidf):
            return encoder.encode(prose.texts_of(cells))
        if isinstance(encoder, Embedded):
            assert self.text_model is not None
            return self.text_model.embed(prose.texts_of(cells))
        return encoder.encode(cells, self.decimal)

    def chunks(self, count: int, *, show: bool) -> Iterator[Rows]:
        """Nodes that the table lacks have a gap in every column."""
        dense_width = sum(one.width for one in self.encoders.values() if not isinstance(one, Tfidf))
        step, listed = max(1, _VALUES_AT_ONCE // max(1, dense_width)), len(self.nodes)
        starts: Iterable[int] = range(0, listed, step)
        if texts := [column for column, one in self.encoders.items() if not isinstance(one, Encoder)]:
            step = min(step, prose.ROWS_AT_ONCE if self.text_model is None else text_models.ROWS_AT_ONCE)
            starts = prose.chunk_starts(self.nodes, texts, step)
        with Progress("Encoding features", count, unit="node", show=show) as progress:
            for start, stop in pairwise([*starts, *range(listed, count, step), count]):
                parts = []
                for column, encoder in self.encoders.items():
                    cells = self.nodes.cells(column, start, stop)
                    if start >= listed:
                        cells = cells.with_values(pa.nulls(stop - start, pa.string()))
                    parts.append(self._encoded(encoder, cells))
                yield joined(parts, self.nodes.table.name, start)
                progress.advance(stop - start)


def structure(topology: Topology, names: pa.Array, *, with_positions: bool) -> np.ndarray:
    """Each node's degrees and those of its neighbours (Cai and Wang 2018).

    `with_positions` adds a sketch of where it lies: random signs, drawn from the ids, averaged over three hops
    (after Chen et al. 2019).
    """
    nodes, width = topology.num_nodes, _PROFILE + _POSITIONS if with_positions else _PROFILE
    out, degrees = scratch_array(nodes * width, np.float32).reshape(nodes, width), np.diff(topology.indptr)
    out[:, 0], out[:, 1] = np.log1p(degrees), np.log1p(count_ids(topology.indices, nodes))
    out[:, 2:_PROFILE] = neighbour_profile(topology.indptr, topology.indices, out[:, 0])
    if with_positions:
        old, new = (scratch_array(nodes * _POSITIONS, np.float32).reshape(nodes, _POSITIONS) for _ in range(2))
        old[:] = np.unpackbits(text_hashes(names)[:, 0].astype("<u4").view(np.uint8).reshape(nodes, 4), axis=1)
        old -= 0.5
        cuts = np.searchsorted(topology.indptr, np.arange(_VALUES_AT_ONCE, topology.num_edges, _VALUES_AT_ONCE))
        for _ in range(_HOPS):
            for start, stop in pairwise([0, *cuts, nodes]):
                indptr = topology.indptr[start : stop + 1]
                shares = np.repeat(1 / (degrees[start:stop] + np.float32(1)), degrees[start:stop]).astype(np.float32)
                products.spmm(
                    indptr - indptr[0], topology.indices[indptr[0] : indptr[-1]], shares, old, new[start:stop]
                )
                new[start:stop] += old[start:stop] / (degrees[start:stop, None] + 1)
            old, new = new, old
        old /= np.sqrt(np.einsum("ij,ij->i", old, old)).clip(min=1e-12)[:, None]
        out[:, _PROFILE:] = old
    return out


def has_positions(encoder: Encoder) -> bool:
    return len(encoder.shift) > _PROFILE


def fit_structure(raw: np.ndarray, is_training: np.ndarray) -> Encoder:
    moments = Moments(raw.shape[1])
    for rows in _slices(raw):
        moments.add(raw[rows], is_training[rows])
    return moments.encoder("(structure)", "structure")


def scaled_structure(raw: np.ndarray, encoder: Encoder) -> Iterator[np.ndarray]:
    return (encoder.scaled(raw[rows]) for rows in _slices(raw))


def _slices(raw: np.ndarray) -> list[slice]:
    step = _VALUES_AT_ONCE // 4 // raw.shape[1]
    return [slice(start, start + step) for start in range(0, len(raw), step)]
