"""A saved run: configuration, history and weights. docs/formats.md specifies it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch
from torch import nn

from scalegnn.algorithms.models import build_model
from scalegnn.checks import whole_number
from scalegnn.errors import DataError, OptionError, ScaleGNNError, StorageError
from scalegnn.files import JsonObject, PathLike, check_replaceable, parse_document
from scalegnn.options import TASKS, ModelOptions
from scalegnn.tasks.scaling import TargetScale
from scalegnn.training.checkpoints import checkpoints_in
from scalegnn.training.result import jsonable
from scalegnn.training.run_store import CONFIG, Bucket, Files, Folder, checksum, is_leftover, run_store_at, staged_name
from scalegnn.training.serialization import State
from scalegnn.training.weights import weights_of
from scalegnn.urls import is_url

FORMAT, VERSION = "scalegnn-run", 1
HISTORY, WEIGHTS, CHECKPOINTS = "history.json", "model.safetensors", "checkpoints"
_CHECKSUMS = "xxh3_128"
# How every config.json that we write begins.
_OPENING = f'{{\n "format": "{FORMAT}",\n "version": {VERSION},'.encode()
_MEND = "Copy the run again from where it came, or train a new one."


def _check_config(content: bytes, where: str) -> None:
    """Raise DataError unless this is the configuration of a run, which may be damaged."""
    if not content.startswith(_OPENING):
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


def save_run(place: PathLike, model: nn.Module, config: State, history: State | None, retry_seconds: float) -> None:
    # Copies, because safetensors refuses tensors that share memory, as GIN's activations do.
    weights = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in weights_of(model).items()}
    described = {WEIGHTS: safetensors.torch.save(weights), HISTORY: _as_json(jsonable(history))}
    document = json.loads(_as_json(jsonable({"format": FORMAT, "version": VERSION, **config})))
    checksums = {name: checksum(content) for name, content in described.items()}
    document[_CHECKSUMS] = checksums | {CONFIG: _checksum_of_config(document)}
    store = Bucket(str(place), retry_seconds) if is_url(place) else Folder(Path(place).expanduser())
    check = partial(_check_bucket, store) if isinstance(store, Bucket) else partial(check_destination, place)
    store.replace(Files(_as_json(document), described), check)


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
            raise DataError(f"{store} is not a saved run: it has no {CONFIG}. `scalegnn train --out` makes one.")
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


@dataclass(frozen=True)
class SavedRun:
    model: nn.Module
    task: str
    features: int
    origin: State | None  # the arguments of `load` for the graph that it trained on
    fingerprint: str
    smoothing: State | None  # Correct and Smooth's settings
    labels: str | None  # a hash of the training labels, if predictions are made from them
    class_names: list[str] | None
    encoding: State | None  # how columns became its features
    target_scale: TargetScale | None


def open_run(place: PathLike) -> SavedRun:
    (config, weights), path = read_run(place), run_store_at(place)
    try:
        graph, described = config["graph"], config["model"]
        if described["options"] is None:
            raise DataError(
                f"{path} holds a {described['class']} that the command line cannot build. Build it in Python, and "
                f"call model.load_state_dict(safetensors.torch.load_file({f'{path}/{WEIGHTS}'!r}))."
            )
        model = build_model(ModelOptions(**described["options"]), graph["features"], described["outputs"])
        smoothing = config["trainer"].get("correct_and_smooth") or None
        known = graph["origin"], graph["fingerprint"], smoothing, graph.get("training_labels")
        scale = TargetScale.from_stored(described.get("target_scale"), described["outputs"])
        run = SavedRun(
            model, graph["task"], graph["features"], *known, graph.get("class_names"), graph.get("encoding"), scale
        )
        _check_types(run)
    except DataError:
        raise
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{path}/{CONFIG} is damaged ({error!r}). {_MEND}") from error
    try:
        tensors = safetensors.torch.load(weights)
    except (KeyError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise DataError(f"{path}/{WEIGHTS} is damaged ({error}). {_MEND}") from error
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise DataError(f"{path}/{WEIGHTS} does not fit the model in {path}/{CONFIG}. {_MEND} {error}") from error
    return run


def _check_types(run: SavedRun) -> None:
    """A configuration with no checksum may hold anything."""
    if run.task not in TASKS:
        raise ValueError(f"unknown task {run.task!r}")
    whole_number("features", run.features, 0)
    kinds = {"origin": dict, "smoothing": dict, "encoding": dict, "class_names": list}
    for name, kind in kinds.items():
        if not isinstance(getattr(run, name), kind | None):
            raise TypeError(f"{name} is a {type(getattr(run, name)).__name__}")
    if run.origin and not isinstance(run.origin["source"], str):
        raise TypeError("the graph's source is not text")
