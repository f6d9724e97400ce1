"""OGB's node and link data sets by name.

The catalogue is read from the ogb package's folder. Importing it would check for updates online.
"""

import csv
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from scalegnn.errors import OptionError
from scalegnn.options import LINK

# The others are knowledge graphs, which predict a relation too, or have a protocol of their own.
_LINK_SETS = ("ogbl-ddi", "ogbl-collab", "ogbl-ppa", "ogbl-citation2")


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    url: str
    split: str
    task: str
    classes: int
    lists_edges_once: bool
    has_edge_features: bool
    metric: str | None = None  # of a link data set


def _facts(package: Path) -> dict[str, dict[str, str]]:
    with open(package / "master.csv", newline="") as file:
        (_, *keys), *columns = zip(*csv.reader(file), strict=True)
    return {name: dict(zip(keys, values, strict=True)) for name, *values in columns}


def catalogue() -> dict[str, Entry]:
    """Empty if ogb is not installed. $SCALEGNN_OGB_URL names a mirror that has the same zip files."""
    spec = importlib.util.find_spec("ogb")
    if spec is None or spec.origin is None:
        return {}
    folder, mirror = Path(spec.origin).parent, os.environ.get("SCALEGNN_OGB_URL", "").rstrip("/")
    of_links = {name: facts for name, facts in _facts(folder / "linkproppred").items() if name in _LINK_SETS}
    entries = {}
    for name, facts in (_facts(folder / "nodeproppred") | of_links).items():
        entries[name.lower()] = Entry(
            name=name,
            url=f"{mirror}/{facts['url'].rpartition('/')[2]}" if mirror else facts["url"],
            split=facts["split"],
            task=LINK if name in of_links else "multilabel" if int(facts["num tasks"]) > 1 else "multiclass",
            classes=int(facts.get("num classes", 0)),
            metric=facts["eval metric"] if name in of_links else None,
            lists_edges_once=facts["add_inverse_edge"] == "True",
            has_edge_features=facts["has_edge_attr"] == "True",
        )
    return entries


def look_up(name: str) -> Entry:
    entries = catalogue()
    if not entries:
        raise OptionError(f"Loading {name} by name needs the ogb package: pip install ogb.")
    if (entry := entries.get(name.lower())) is None:
        known = ", ".join(one.name for one in entries.values())
        raise OptionError(f"{name} is not one of OGB's data sets that can be loaded. Choose from: {known}.")
    return entry


def recognise(folder: Path) -> Entry | None:
    """The data set that a folder holds, by its release note or by a split that only one data set has."""
    entries = list(catalogue().values())
    notes = " ".join(note.read_text(errors="replace") for note in folder.glob("RELEASE_v*.txt")).split()
    by_note = [entry for entry in entries if entry.name in notes]
    has_links = any(folder.glob("split/*/valid.pt"))
    alike = [entry for entry in entries if (entry.task == LINK) == has_links]
    by_split = [entry for entry in alike if (folder / "split" / entry.split).is_dir()]
    return next((found[0] for found in (by_note, by_split) if len(found) == 1), None)
