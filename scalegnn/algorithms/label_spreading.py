"""Label propagation (Zhu and Ghahramani 2002) and Correct and Smooth (Huang et al. 2021), as PyG defines them.

They hold at most three matrices of [nodes, classes], which spill to disk like activations, and nothing else as
wide. With edge weights the matrix is D^-1/2 W D^-1/2, where PyG would take the weights as normalised already.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import xxhash
from torch_geometric.nn import LabelPropagation

from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures
from scalegnn.hardware.workspace import Workspace
from scalegnn.kernels import products
from scalegnn.options import SmoothingOptions
from scalegnn.progress import Progress
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.propagation import Propagation

_CHUNK_ELEMENTS = 1 << 20
# Scores become logits by their logarithm, and many are zero.
_LEAST_SCORE = np.float32(1e-30)

# Changes a chunk of P @ state, in place, into those nodes' next state.
_Update = Callable[[np.ndarray, np.ndarray], None]
# Makes the rows of some known nodes, from their places among all known nodes.
_KnownRows = Callable[[np.ndarray], np.ndarray]


class LabelSpreading:
    """Only the labels of the training split are ever read."""

    def __init__(self, graph: GraphData) -> None:
        labels = graph.labels
        if labels is None or not labels.has_classes or not graph.splits:
            raise OptionError(
                "Label propagation and Correct and Smooth spread the training nodes' classes, and "
                f"{graph.name} has {f'a {graph.task} task' if graph.splits and labels else 'none'}. Use a model alone."
            )
        graph.verify("Spreading labels")
        self._graph = graph
        self._known = np.sort(labels.labelled(graph.splits[0]["train"]))
        self._classes = labels.read(self._known)

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.concatenate([self._known, self._classes]).data)

    def _check_width(self, width: int) -> None:
        if self._classes.max(initial=0) >= width:
            raise OptionError(f"The model has {width} classes, and {self._graph.name} has class {self._classes.max()}.")

    def _truth(self, places: np.ndarray, width: int) -> np.ndarray:
        """The one-hot rows of the known nodes at these places."""
        truth = np.zeros((len(places), width), np.float32)
        truth[np.arange(len(truth)), self._classes[places]] = 1
        return truth

    def _known_in_chunks(self, width: int) -> list[np.ndarray]:
        return np.array_split(np.arange(len(self._known)), 1 + len(self._known) * width // _CHUNK_ELEMENTS)

    def _symmetric(self) -> Propagation:
        return Propagation.gcn(self._graph, Normalisation.of(self._graph, None))

    def _zeros(self, width: int, space: Workspace) -> np.ndarray:
        (out,) = space.matrices(self._graph.num_nodes, width)
        out[:] = 0
        return out

    def _iterate(
        self, title: str | None, matrix: Propagation, state: np.ndarray, spare: np.ndarray, steps: int, update: _Update
    ) -> tuple[np.ndarray, np.ndarray]:
        with Progress(title or "", steps, unit="step", show=title is not None) as progress:
            for _ in range(steps):
                for nodes, rows in matrix.times(ArrayFeatures(state)):
                    update(nodes, rows)
                    products.scatter(rows, nodes, spare)
                state, spare = spare, state
                progress.advance()
        return state, spare

    def _from_known(self, start: _KnownRows, alpha: float, bounds: tuple[int, int] | None) -> _Update:
        """The step whose starting state is `start` on the known nodes, and zero elsewhere. No bounds: they stay."""
        place = np.full(self._graph.num_nodes, -1, np.int32 if len(self._known) < 2**31 else np.int64)
        place[self._known] = np.arange(len(self._known))

        def update(nodes: np.ndarray, rows: np.ndarray) -> None:
            here = np.flatnonzero(place[nodes] >= 0)
            rows *= np.float32(alpha)
            if bounds is None:
                rows[here] = start(place[nodes[here]])
            else:
                rows[here] += np.float32(1 - alpha) * start(place[nodes[here]])
                np.clip(rows, *bounds, out=rows)

        return update

    def propagate(self, model: LabelPropagation, space: Workspace, *, show: bool) -> np.ndarray:
        """The logarithm of every node's scores."""
        self._check_width(width := self._graph.num_classes)
        state, spare = self._zeros(width, space), self._zeros(width, space)
        state[self._known, self._classes] = 1
        update = self._from_known(partial(self._truth, width=width), model.alpha, (0, 1))
        title = "Label propagation" if show else None
        return _logarithm(self._iterate(title, self._symmetric(), state, spare, model.num_layers, update)[0])

    def correct_and_smooth(
        self, logits: np.ndarray, options: SmoothingOptions, space: Workspace, *, show: bool
    ) -> np.ndarray:
        """The logarithm of every node's smoothed scores. `logits` is used up."""
        single = logits.shape[1] == 1  # a binary model's margin
        scores = np.concatenate([np.zeros_like(logits), logits], axis=1) if single else logits
        for rows in _slices(scores):
            scores[rows] = torch.from_numpy(scores[rows]).softmax(1).numpy()
        width, matrix, autoscale = scores.shape[1], self._symmetric(), options.correct_scale is None
        self._check_width(width)

        def errors(places: np.ndarray) -> np.ndarray:
            return self._truth(places, width) - scores[self._known[places]]

        state, spare, total_error = self._zeros(width, space), self._zeros(width, space), 0.0
        for places in self._known_in_chunks(width):
            state[self._known[places]] = some = errors(places)
            total_error += np.abs(some).sum(dtype=np.float64)
        update = self._from_known(errors, options.correct_alpha, (-1, 1) if autoscale else None)
        state, spare = self._iterate(
            "Correcting" if show else None, matrix, state, spare, options.correct_steps, update
        )
        usual = np.float32(total_error / len(self._known))
        for rows in _slices(scores):
            scores[rows] += state[rows] * (_autoscale(state[rows], usual) if autoscale else options.correct_scale)
        scores[self._known] = 0
        scores[self._known, self._classes] = 1
        del update
        state[:] = scores
        scores *= np.float32(1 - options.smooth_alpha)

        def smooth(nodes: np.ndarray, rows: np.ndarray) -> None:
            rows *= np.float32(options.smooth_alpha)
            rows += ArrayFeatures(scores).read(nodes)
            np.clip(rows, 0, 1, out=rows)

        if options.smooth_norm == "mean":
            matrix = Propagation.weighted_mean(self._graph)
        out = _logarithm(
            self._iterate("Smoothing" if show else None, matrix, state, spare, options.smooth_steps, smooth)[0]
        )
        return out[:, 1:] - out[:, :1] if single else out


def _autoscale(errors: np.ndarray, usual: np.float32) -> np.ndarray:
    """The gain that gives each row's errors the `usual` sum; as in PyG, 1 where that would be huge."""
    with np.errstate(all="ignore"):
        gain = usual / np.abs(errors).sum(1, keepdims=True)
    return np.where(gain <= 1000, gain, np.float32(1))


def _slices(matrix: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _logarithm(scores: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(scores, _LEAST_SCORE, out=scores), out=scores)
