"""The graph that a saved run predicts on: its edges, features and classes are read as those that the run trained on."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from scalegnn.algorithms.label_spreading import LabelSpreading
from scalegnn.coarsening.build import original_of
from scalegnn.datasets.edge_settings import EdgeSettings, check_read_alike, settings_from
from scalegnn.datasets.reencoding import encoded_like
from scalegnn.datasets.sources import is_table, load_data
from scalegnn.datasets.table_import import import_tables
from scalegnn.errors import DataError, OptionError, RelationError
from scalegnn.files import JsonObject
from scalegnn.graph.data import GraphData
from scalegnn.graph.labels import Labels
from scalegnn.graph.splits import PARTS
from scalegnn.graph.typed import with_types
from scalegnn.options import LINK, SourceOptions, TableOptions
from scalegnn.progress import say, warn
from scalegnn.training.saved_runs import SavedRun, hash_of_training_nodes, loading_its_graph
from scalegnn.urls import is_url


@dataclass(frozen=True)
class RunGraph:
    """A prediction needs no labels, so what is wrong with them is kept until scores are asked for."""

    graph: GraphData  # with the run's task and classes, even if no node has a label
    why_no_scores: str | None = None
    doubts: tuple[str, ...] = ()  # about its scores


def graph_for(saved: SavedRun, source: object, split: object, caching: Mapping[str, object]) -> RunGraph:
    """Without a `source`, it is the graph that the run trained on."""
    given, why_no_scores = {name: value for name, value in caching.items() if value is not None}, None
    if source is not None:
        graph = _other_graph(saved, source, split, given)
    else:
        graph, why_no_scores = _own_graph(saved, split, given)
    graph.verify(None)
    _check_features(saved, graph)
    if (graph.links is None) == (saved.task == LINK):
        raise DataError(f"{saved.place} has the task {saved.task}, and {graph.name} is a graph for another.")
    if saved.task == LINK:
        return RunGraph(graph)
    is_same, doubts = graph.fingerprint() == saved.fingerprint, []
    if saved.labels:
        _check_spread_labels(saved, graph, must_be_the_runs=is_same and split is None)
    if is_same and split is None and saved.training_nodes not in (None, hash_of_training_nodes(graph)):
        doubts.append(
            f"{saved.place} trained on another split of this graph, so these nodes may have been among its training "
            "nodes. Give `load_run` its split, as `split=`."
        )
    try:
        labels, unknown = _labels_like(saved, graph)
    except DataError as error:
        labels, unknown, why_no_scores = _no_labels(saved, len(graph.rows_of_type(graph.target))), None, str(error)
    splits = graph.splits or [{part: np.empty(0, np.int64) for part in PARTS}]
    return RunGraph(graph.with_nodes(labels=labels, splits=splits), why_no_scores, (*doubts, *filter(None, [unknown])))


def _own_graph(saved: SavedRun, split: object, caching: JsonObject) -> tuple[GraphData, str | None]:
    """And why it cannot be scored, if the file of its split has gone."""
    if not saved.origin:
        raise OptionError(
            f"{saved.place} trained on a graph in memory. Give a graph to predict on: `graph=` in Python, or --graph "
            "for one that is stored with graph.save()."
        )
    origin, why_no_scores = saved.origin | caching, None
    if split is not None:
        origin["split"] = split
    elif saved.task == LINK:
        pass  # its split is a seed or a column
    elif isinstance(file := origin.get("split"), str) and not saved.labels and not os.path.exists(file):
        origin["split"] = None
        why_no_scores = f"The run's split, {file}, is gone. Give it to `load_run`, as `split=`."
    with loading_its_graph(saved.place, origin):
        graph = load_data(**origin)
    if graph.fingerprint() != saved.fingerprint:
        raise DataError(
            f"{origin['source']} has changed since {saved.place} trained on it. To use it, pass --graph (in Python, "
            "`graph=`)."
        )
    if graph.coarsening is None:
        return graph, why_no_scores
    if (original := original_of(graph)) is None:
        raise DataError(
            f"{saved.place} trained on a coarse graph. Name the graph to predict on, with --graph (in Python, "
            "`graph=`)."
        )
    return original, why_no_scores


def _other_graph(saved: SavedRun, source: object, split: object, caching: JsonObject) -> GraphData:
    origin, from_columns = saved.origin or {}, bool(saved.encoding and saved.encoding.get("columns"))
    kept: JsonObject = {name: origin.get(name) for name in ("directed", "feature_format")}
    kept = {name: value for name, value in kept.items() if not from_columns and value}
    kept |= {name: origin.get(name) for name in ("cache_dir", "cache_size") if is_url(source)}
    kept |= {"target": saved.target} if saved.target and saved.task != LINK else {}
    edges = settings_from(saved.encoding, origin.get("source"))
    load = partial(load_data, _read_like(source, edges), split=split, **kept | caching)
    graph = _with_links(saved, load, is_split_given=split is not None) if saved.task == LINK else load()
    if edges is not None:
        reads_weights = bool(saved.options.correct_and_smooth or getattr(saved.model, "supports_edge_weight", True))
        check_read_alike(graph, edges, saved.place, reads_weights=reads_weights)
    return _typed_like(saved, encoded_like(graph, saved.encoding, saved.place))


def _typed_like(saved: SavedRun, graph: GraphData) -> GraphData:
    """The run's types in the run's order. Many layers, such as HGTConv, know a relation only by its number."""
    if not saved.node_types or graph.schema is None:
        return graph
    theirs, ours = [*saved.node_types, *saved.relations], [*graph.node_sets, *graph.schema.relations]
    if missing := [one for one in theirs if one not in ours]:
        raise DataError(
            f"{saved.place} trained on a graph with {missing[0]!r}, and {graph.name} lacks that. Add it, even if it is "
            "empty."
        )
    for name, width in saved.node_types.items():
        if (own := graph.node_sets[name].features.shape[1]) != width:
            raise DataError(f"{saved.place} trained on {width} features of {name!r}, and {graph.name} has {own}.")
    if new := [one for one in ours if one not in theirs]:
        warn(f"{saved.place} does not know {', '.join(map(repr, new))}, so its predictions leave that out.")
    return with_types(graph, list(saved.node_types), saved.relations)


def _with_links(saved: SavedRun, load: Callable[..., GraphData], *, is_split_given: bool) -> GraphData:
    """The run's own graph is split as it was. Another keeps all its edges, unless it has a split of its own."""
    load = partial(load, task=LINK, target=saved.relation)
    try:
        graph = load()
    except RelationError:
        raise DataError(
            f"{saved.place} predicts the relation {saved.relation}, which this graph lacks. If it comes from tables, "
            f"import them with --like {saved.place}, which gives their types and relations the run's names."
        ) from None
    if is_split_given or graph.fingerprint() == saved.fingerprint:
        return graph
    with suppress(OptionError), warnings.catch_warnings():  # it is refused for a graph that is split already
        warnings.simplefilter("ignore")
        return load(holdout=(0, 0))
    return graph


def _read_like(source: object, edges: EdgeSettings | None) -> object:
    """A table of edges is imported with the direction and the weights that the run trained on."""
    if edges is None or not (edges.directed or edges.weight):
        return source
    if not isinstance(source, str | os.PathLike) or not is_table(os.fspath(source)):
        return source
    try:
        options, loading = TableOptions(weight=edges.weight), SourceOptions(directed=edges.directed)
        graph, summary = import_tables(source, None, options, loading, None)
    except OptionError as error:
        raise OptionError(f"{error} The run trained on weighted edges: import this table with --weight.") from None
    say(str(summary))
    return graph


def _check_features(saved: SavedRun, graph: GraphData) -> None:
    if saved.weights and graph.num_features != saved.features:
        raise DataError(
            f"The model of {saved.place} takes {saved.features} features, and the graph has {graph.num_features}."
        )
    if saved.model is None and saved.edge_features not in (0, graph.num_edge_features):
        warn(
            f"{saved.place} trained on a graph with {saved.edge_features} edge features, and {graph.name} has "
            f"{graph.num_edge_features}."
        )


def _check_spread_labels(saved: SavedRun, graph: GraphData, *, must_be_the_runs: bool) -> None:
    if graph.labels is None or not graph.splits:
        raise DataError(f"{saved.place} predicts by spreading training labels, and {graph.name} has no labels.")
    if saved.class_names and list(graph.class_names or ()) != saved.class_names:
        raise DataError(f"{saved.place} spreads training labels, and {graph.name} has other classes than it had.")
    if must_be_the_runs and saved.labels != LabelSpreading(graph).fingerprint():
        raise DataError(
            f"{saved.place} predicts from its training labels, and {graph.name} has others. Say which to use, with "
            "--graph and --split (in Python, `split=`)."
        )


def _labels_of_run(saved: SavedRun, values: np.ndarray) -> Labels:
    return Labels(values, saved.task, saved.classes, tuple(saved.class_names) if saved.class_names else None)


def _no_labels(saved: SavedRun, nodes: int) -> Labels:
    """They take no memory."""
    has_classes = saved.task in ("multiclass", "binary")
    return _labels_of_run(saved, np.broadcast_to(np.float32("nan"), nodes if has_classes else (nodes, saved.classes)))


def _labels_like(saved: SavedRun, graph: GraphData) -> tuple[Labels, str | None]:
    """The graph's labels, numbered as the run's; and a warning if some are of classes that the run does not know."""
    if graph.labels is None or not graph.splits:
        raise DataError(
            f"{graph.name} has no labels, so there is nothing to score. `predict`, `embed` and `write_predictions` "
            "need none."
        )
    labels = graph.labels
    if labels.task != saved.task and not (labels.has_classes and saved.task in ("multiclass", "binary")):
        labels = load_data(graph, task=saved.task).labels or labels
    places = _places_in_run(saved, labels)
    if np.array_equal(places, np.arange(labels.width)) and (labels.has_classes or labels.width == saved.classes):
        return _labels_of_run(saved, labels.values), None
    values = labels.read(np.arange(len(labels.values)))
    if (places < 0).all() or not (labels.has_classes or (labels.class_names and saved.class_names)):
        raise DataError(
            f"The labels of {graph.name} are not those that {saved.place} predicts, so it cannot be scored."
        )
    if not labels.has_classes:
        targets = np.full((len(values), saved.classes), np.nan, np.float32)
        targets[:, places[places >= 0]] = values[:, places >= 0]
        return _labels_of_run(saved, targets), None
    classes = np.append(places, -1)[values]
    if not len(unknown := values[(classes < 0) & (values >= 0)]):
        return _labels_of_run(saved, classes), None
    example = labels.class_names[unknown[0]] if labels.class_names else int(unknown[0])
    return _labels_of_run(saved, classes), (
        f"{len(unknown):,} nodes of {graph.name} have a class that {saved.place} does not know, such as {example!r}. "
        "The scores leave them out."
    )


def _places_in_run(saved: SavedRun, labels: Labels) -> np.ndarray:
    """The run's number for each class or target of `labels`, or -1. Where both have names, those decide."""
    ours, theirs = labels.class_names, saved.class_names
    if ours and not theirs and all(map(str.isdigit, ours)):
        theirs = [str(k) for k in range(saved.classes)]
    if not ours or not theirs or list(ours) == theirs or (labels.width == saved.classes == 1):
        return np.where(np.arange(labels.width) < saved.classes, np.arange(labels.width), -1)
    numbers = {name: k for k, name in enumerate(theirs)}
    return np.array([numbers.get(name, -1) for name in ours])
