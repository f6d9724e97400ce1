"""The splits of OGB's link data sets. Their `.pt` files are pickles, which are read without running any code."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from scalegnn.datasets.given_links import checked_ends, pairs_of_split
from scalegnn.datasets.ogb_catalogue import Entry
from scalegnn.errors import DataError
from scalegnn.graph.links import NO_PAIRS, Links, Pairs
from scalegnn.graph.splits import PARTS

_NUMBER_TYPES = "?bBhHiIlLqQefd"


def link_split_in(folder: Path, entry: Entry | None) -> Path | None:
    """The folder of a link split, if the data set has one."""
    found = sorted(path.parent for path in folder.glob("split/*/valid.pt"))
    return next((path for path in found if entry is not None and path.name == entry.split), next(iter(found), None))


def read_arrays(path: Path) -> Mapping[str, object]:
    """Only tensors, and NumPy's arrays of numbers, may be in it."""
    import torch

    rebuild = np.empty(0).__reduce__()[0]
    allowed = [
        *((rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *(np.ndarray, np.dtype),
        *(type(np.dtype(code)) for code in _NUMBER_TYPES),
    ]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.simplefilter("ignore")
            found = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{path} holds more than arrays of numbers. Reading it could run code, so it is not read."
        ) from error
    except Exception as error:  # a damaged pickle raises almost anything
        raise DataError(f"{path} is damaged ({type(error).__name__}). Download the data set again.") from error
    if not isinstance(found, Mapping):
        raise DataError(f"{path} should hold a dict of arrays, and holds a {type(found).__name__}.")
    return found


def read_links(split: Path, num_nodes: int, where: str, edges: Iterator[np.ndarray], entry: Entry | None) -> Links:
    """The `edges` in `raw` are the training links. The split is kept as it is published.

    So a pair of authors in ogbl-collab who work together again is both trained and scored on.
    """
    counts = num_nodes, num_nodes
    splits = {part: pairs_of_split(read_arrays(path := split / f"{part}.pt"), counts, str(path)) for part in PARTS[1:]}
    train = np.concatenate([NO_PAIRS.ends, *(checked_ends(chunk.T, counts, where) for chunk in edges)])
    return Links(
        splits={"train": Pairs(train[train[:, 0] != train[:, 1]]), **splits},
        is_symmetric=splits["valid"].negatives is None,  # ogbl-citation2 ranks each paper's references
        metric=entry.metric if entry else None,
    )
