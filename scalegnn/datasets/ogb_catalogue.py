"""OGB's node data sets by name.

The catalogue is read from the ogb package's folder. Importing it would check for updates online.
"""

import csv
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from scalegnn.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    url: str
    split: str
    task: str
    classes: int
    lists_edges_once: bool
    has_edge_features: bool


def catalogue() -> dict[str, Entry]:
    """Empty if ogb is not installed. $SCALEGNN_OGB_URL names a mirror that has the same zip files."""
    spec = importlib.util.find_spec("ogb")
    if spec is None or spec.origin is None:
        return {}
    with open(Path(spec.origin).parent / "nodeproppred" / "master.csv", newline="") as file:
        (_, *keys), *columns = zip(*csv.reader(file), strict=True)
    mirror = os.environ.get("SCALEGNN_OGB_URL", "").rstrip("/")
    entries = {}
    for name, *values in columns:
        facts = dict(zip(keys, values, strict=True))
        entries[name.lower()] = Entry(
            name=name,
            url=f"{mirror}/{facts['url'].rpartition('/')[2]}" if mirror else facts["url"],
            split=facts["split"],
            task="multilabel" if int(facts["num tasks"]) > 1 else "multiclass",
            classes=int(facts["num classes"]),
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
        raise OptionError(f"{name} is not one of OGB's node data sets. Choose from: {known}.")
    return entry


def recognise(folder: Path) -> Entry | None:
    """The data set that a folder holds, by its release note or by a split that only one data set has."""
    entries = list(catalogue().values())
    notes = " ".join(note.read_text(errors="replace") for note in folder.glob("RELEASE_v*.txt")).split()
    by_note = [entry for entry in entries if entry.name in notes]
    by_split = [entry for entry in entries if (folder / "split" / entry.split).is_dir()]
    return next((found[0] for found in (by_note, by_split) if len(found) == 1), None)
