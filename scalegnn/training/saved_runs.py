"""A saved run: configuration, history and weights. docs/formats.md specifies it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
from torch import nn

from scalegnn.algorithms.models import build_model
from scalegnn.algorithms.typed_module import TypedInputs
from scalegnn.checks import whole_number
from scalegnn.errors import DataError, OptionError, ScaleGNNError, StorageError
from scalegnn.files import JsonObject, PathLike, check_replaceable, parse_document
from scalegnn.graph.data import GraphData
from scalegnn.graph.schema import Relation
from scalegnn.options import DECODERS, LINK, OF_LINKS, TASKS, ModelOptions, TrainerOptions
from scalegnn.sampling import Neighbor
from scalegnn.tasks.scaling import TargetScale
from scalegnn.training.checkpoints import checkpoints_in
from scalegnn.training.large_arrays import LargeArrays
from scalegnn.training.result import jsonable
from scalegnn.training.run_store import CONFIG, Bucket, Files, Folder, checksum, is_leftover, run_store_at, staged_name
from scalegnn.training.saved_decoders import SavedDecoder, with_decoder
from scalegnn.training.saved_embeddings import SavedEmbeddings
from scalegnn.training.serialization import ARRAYS, State
from scalegnn.training.weights import Weights, weights_of
from scalegnn.urls import is_url

# Version 2 is written only for a run with learned embeddings.
FORMAT, VERSION = "scalegnn-run", 2
HISTORY, WEIGHTS, CHECKPOINTS = "history.json", "model.safetensors", "checkpoints"
_CHECKSUMS = "xxh3_128"
# How every config.json that we write begins.
_OPENINGS = tuple(f'{{\n "format": "{FORMAT}",\n "version": {one},'.encode() for one in range(1, VERSION + 1))
_OPTIONS_OF_SCORING = (
    "correct_and_smooth",
    "eval_fanout",
    "seed",
    "class_weights",
    "representation",
    "node_embeddings",
)
_MEND = "Copy the run again from where it came, or train a new one."


def _check_config(content: bytes, where: str) -> None:
    """Raise DataError unless this is the configuration of a run, which may be damaged."""
    if not content.startswith(_OPENINGS):
        parse_document(content, where, kind=FORMAT, version=VERSION)


def _own_files(folder: Path) -> set[str]:
    store = Folder(folder)
    always = {CHECKPOINTS} if (folder / CHECKPOINTS).is_dir() else set()
    always |= set(filter(is_leftover, store.names()))
    try:
        if (config := store.get(CONFIG)) is not None:
            _check_config(config, CONFIG)
        elif not checkpoints_in(Folder(folder / CHECKPOINTS)):
            return always
    except ScaleGNNError:
        return set()
    return always | {CONFIG, HISTORY, WEIGHTS}


def check_destination(place: PathLike) -> None:
    if is_url(place):
        _check_bucket(Bucket(str(place)))
    else:
        check_replaceable(Path(place).expanduser(), _own_files)


def _check_bucket(bucket: Bucket) -> None:
    if CONFIG in (names := bucket.names()):
        _check_config(bucket.read(CONFIG), f"{bucket}/{CONFIG}")
    others = {name for name in names - {CONFIG, HISTORY, WEIGHTS} if not is_leftover(name)}
    if foreign := sorted(name for name in others if not name.startswith(f"{CHECKPOINTS}/")):
        raise StorageError(f"{bucket} holds {foreign[0]!r}, which is no part of a run. Choose a new name.")


def _as_json(document: object) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def _checksum_of_config(config: JsonObject) -> str:
    """It covers the values, and not their layout. It leaves out where the graph lies, so that this can be corrected."""
    covered = {key: value for key, value in config.items() if key != _CHECKSUMS}
    if origin := config["graph"]["origin"]:
        covered["graph"] = config["graph"] | {"origin": origin | {"source": None}}
    return checksum(json.dumps(covered, sort_keys=True).encode())


def save_run(
    place: PathLike,
    model: nn.Module,
    config: State,
    history: State | None,
    retry_seconds: float,
    large: LargeArrays | None = None,
    decoder: nn.Module | None = None,
) -> None:
    weights = with_decoder(weights_of(model), decoder)
    # Copies, because safetensors refuses tensors that share memory, as GIN's activations do.
    weights = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in weights.items()}
    described = {WEIGHTS: safetensors.torch.save(weights), HISTORY: _as_json(jsonable(history))}
    version, large = 1, large or LargeArrays({})
    if large.entries:
        version, config = VERSION, config | {ARRAYS: large.entries}
    document = json.loads(_as_json(jsonable({"format": FORMAT, "version": version, **config})))
    checksums = {name: checksum(content) for name, content in described.items()}
    document[_CHECKSUMS] = checksums | {CONFIG: _checksum_of_config(document)}
    store = Bucket(str(place), retry_seconds) if is_url(place) else Folder(Path(place).expanduser())
    check = partial(_check_bucket, store) if isinstance(store, Bucket) else partial(check_destination, place)
    store.replace(Files(_as_json(document), described, large.files), check)


def _read_config(store: Folder | Bucket, content: bytes) -> JsonObject:
    where = f"{store}/{CONFIG}"
    try:
        json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is damaged: it is not valid JSON ({error}). {_MEND}") from error
    config = parse_document(content, where, kind=FORMAT, version=VERSION)
    try:
        expected = config.setdefault(_CHECKSUMS, {}).get(CONFIG)  # the first release wrote no checksums
        is_intact = expected is None or expected == _checksum_of_config(config)
    except (AttributeError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise DataError(
            f"{where} was edited or is damaged: it fails its checksum. Undo the edit, or copy the run again. If you "
            f'meant the edit, delete "{_CHECKSUMS}" from that file.'
        )
    return config


def read_run(place: PathLike) -> tuple[JsonObject, bytes]:
    """The checked configuration and weights of one run, even while another replaces it."""
    store = run_store_at(place)
    while True:
        if (content := store.get(CONFIG)) is None:
            raise DataError(
                f"{store} is not a saved run: it has no {CONFIG}. `scalegnn train --out` makes one, or with --seeds "
                "one for each seed, such as seed-0, inside that folder."
            )
        config = _read_config(store, content)
        expected = config[_CHECKSUMS].get(WEIGHTS)
        is_checksum = re.fullmatch("[0-9a-f]{32}", str(expected))
        weights = (is_checksum and store.get(staged_name(WEIGHTS, expected))) or store.get(WEIGHTS)
        if store.get(CONFIG) == content:
            break
    if weights is None:
        raise DataError(f"{store}/{WEIGHTS} is missing. {_MEND}")
    if expected not in (None, checksum(weights)):
        raise DataError(
            f"{store}/{WEIGHTS} is damaged or was replaced: it fails the checksum in {CONFIG}. {_MEND} If you put "
            f'these weights there yourself, delete "{_CHECKSUMS}" from {CONFIG}.'
        )
    return config, weights


@contextmanager
def loading_its_graph(run: PathLike, origin: JsonObject) -> Iterator[None]:
    """Around `load(**origin)`: say where the name of a graph that cannot be loaded came from."""
    try:
        yield
    except (DataError, OptionError) as error:
        raise type(error)(
            f"{run_store_at(run)}/{CONFIG} says that the run trained on {origin['source']}, which cannot be loaded. If "
            f"that graph has moved, give its new place with --graph (in Python, `graph=`). The cause: {error}"
        ) from error


def hash_of_training_nodes(graph: GraphData) -> str | None:
    return checksum(np.sort(graph.splits[0]["train"]).astype("<i8").tobytes()) if graph.splits else None


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    place: str
    config: JsonObject  # as it was read
    model: nn.Module | None  # with its weights; None for one that only the user's code can build
    model_class: str
    layers: dict[str, str]  # the class of each of its modules, by name
    weights: Weights
    embeddings: SavedEmbeddings
    decoder: SavedDecoder
    relation: list[str] | None  # the one whose links it learned, on a typed graph
    options: TrainerOptions  # only those that decide predictions and scores
    sampler: Neighbor | None  # how it sampled where it could not be exact
    target: str | None  # on a typed graph, the type whose labels it learned
    node_types: dict[str, int]  # a typed graph's, in its order, with the widths of their features
    relations: list[Relation]
    task: str
    classes: int
    class_names: list[str] | None
    target_scale: TargetScale | None
    features: int
    edge_features: int
    encoding: State | None  # how columns became its features
    origin: State | None  # the arguments of `load` for the graph that it trained on
    fingerprint: str
    training_nodes: str | None  # a hash
    labels: str | None  # a hash of the training labels, if predictions are made from them


def _described_by(config: JsonObject, store: Folder | Bucket, weights: Weights) -> SavedRun:
    graph, model, sampler = config["graph"], config["model"], config["sampler"]
    options = {name: value for name, value in config["trainer"].items() if name in _OPTIONS_OF_SCORING}
    decoder = SavedDecoder({}, None)
    if graph["task"] == LINK:
        options |= {name: value for name, value in config["trainer"].items() if name in OF_LINKS}
        own_class = None if options["decoder"] in (None, *DECODERS) else str(options.pop("decoder"))
        decoder = SavedDecoder.taken_from(weights, own_class)
    inputs = model.get("inputs", graph["features"])
    if isinstance(typed := model.get("typed_inputs"), dict):
        inputs = TypedInputs(
            dict(typed["widths"]), [(source, name, target) for source, name, target in typed["relations"]]
        )
    is_by_hops = sampler["class"] in ("Neighbor", "Labor")
    return SavedRun(
        place=str(store),
        config=config,
        model=None
        if model["options"] is None
        else build_model(ModelOptions(**model["options"]), inputs, model["outputs"]),
        model_class=str(model["class"]),
        layers=dict(model.get("layers", {})),
        weights=weights,
        embeddings=SavedEmbeddings(store, config.get(ARRAYS, {})),
        decoder=decoder,
        relation=graph.get("relation"),
        options=TrainerOptions(**options),
        sampler=Neighbor(sampler["fanout"], batch_size=sampler["batch_size"]) if is_by_hops else None,
        target=graph.get("target"),
        node_types={name: one["features"] for name, one in graph.get("node_types", {}).items()},
        relations=[(one["source"], one["name"], one["target"]) for one in graph.get("relations", ())],
        task=graph["task"],
        classes=graph["classes"],
        class_names=graph.get("class_names"),
        target_scale=TargetScale.from_stored(model.get("target_scale"), model["outputs"]),
        features=graph["features"],
        edge_features=graph.get("edge_features", 0),
        encoding=graph.get("encoding"),
        origin=graph["origin"],
        fingerprint=graph["fingerprint"],
        training_nodes=graph.get("training_nodes"),
        labels=graph.get("training_labels"),
    )


def open_run(place: PathLike) -> SavedRun:
    (config, content), path = read_run(place), run_store_at(place)
    try:
        weights = safetensors.torch.load(content)
    except (KeyError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise DataError(f"{path}/{WEIGHTS} is damaged ({error}). {_MEND}") from error
    try:
        _check_types(run := _described_by(config, path, weights))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{path}/{CONFIG} is damaged ({error!r}). {_MEND}") from error
    try:
        if run.model is not None:
            run.model.load_state_dict(weights)
    except RuntimeError as error:
        raise DataError(f"{path}/{WEIGHTS} does not fit the model in {path}/{CONFIG}. {_MEND} {error}") from error
    return run


def _check_types(run: SavedRun) -> None:
    """A configuration with no checksum may hold anything."""
    if run.task not in (*TASKS, LINK):
        raise ValueError(f"unknown task {run.task!r}")
    whole_number("features", run.features, 0)
    whole_number("classes", run.classes, 0 if run.task == LINK else 1)
    run.embeddings.check()
    kinds = {"target": str, "relation": list, "origin": dict, "encoding": dict, "class_names": list}
    for name, kind in kinds.items():
        if not isinstance(getattr(run, name), kind | None):
            raise TypeError(f"{name} is a {type(getattr(run, name)).__name__}")
    if run.origin and not isinstance(run.origin["source"], str):
        raise TypeError("the graph's source is not text")
