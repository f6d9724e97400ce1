"""The graphs that the notebooks use. With a graph of your own you need none of this: call `sg.load`.

Each function says which graph it returns. It takes the first of these that it can get:

1. A local copy in the folder that $SCALEGNN_TEST_DATA names.
2. A download, if scalegnn knows the data set by name. Nothing is downloaded if that folder is named, or if
   $SCALEGNN_OFFLINE is set.
3. A synthetic graph, on which the same code runs.
"""

import os
import tempfile
from pathlib import Path

import pandas as pd
import torch
import yaml
from sklearn.decomposition import PCA

import scalegnn as sg


def _local(name: str) -> Path | None:
    folder = os.environ.get("SCALEGNN_TEST_DATA")
    return Path(folder, name).resolve() if folder and Path(folder, name).exists() else None


def _downloaded(name: str) -> sg.Graph | None:
    if os.environ.get("SCALEGNN_TEST_DATA") or os.environ.get("SCALEGNN_OFFLINE"):
        return None
    try:
        return sg.load(name)
    except sg.ScaleGNNError as error:
        print(error)
        return None


def _synthetic(source: str, instead_of: str) -> sg.Graph:
    print(
        f"{instead_of} is not available here, so this is the SYNTHETIC graph {source}.\n"
        f"Its scores say nothing about those on {instead_of}."
    )
    return sg.load(source)


def products() -> sg.Graph:
    """ogbn-products, which is a download of 1.4 GiB."""
    return _downloaded("ogbn-products") or _synthetic("synthetic:products:0.02", "ogbn-products")


def computers() -> sg.Graph:
    """Amazon Computers. Its 767 words are reduced to 100 principal components, as those of ogbn-products are."""
    path = _local("amazon-computers/graph.npz")
    words = sg.load(path) if path else _downloaded("amazon-computers")
    if words is None:
        return _synthetic("synthetic:products:0.005", "Amazon Computers")
    data = words.to_pyg()
    data.x = torch.from_numpy(PCA(100, random_state=0).fit_transform(data.x.numpy()))
    graph = sg.load(data)
    graph.name = "amazon-computers"
    print("This is Amazon Computers (McAuley et al. 2015; Shchur et al. 2018), with 100 principal components.")
    return graph


def papers() -> sg.Graph:
    """ACM: a typed graph of papers, authors and subjects, in which only the papers have features."""
    if (folder := _local("acm")) is None:
        return _synthetic("synthetic:mag:0.0005", "ACM")
    paper = {"table": f"{folder}/papers.csv", "id": "paper", "label": "area", "features": f"{folder}/paper-words.npz"}
    edges = [
        {"table": f"{folder}/written_by.csv", "src": "paper", "dst": "author"},
        {"table": f"{folder}/about.csv", "src": "paper", "dst": "subject"},
    ]
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "acm.yaml")
        listing.write_text(yaml.safe_dump({"nodes": {"paper": paper}, "edges": edges}))
        graph = sg.datasets.from_tables(listing, quiet=True)
    print("This is ACM (Wang et al. 2021).")
    return graph


def visits() -> pd.DataFrame:
    """Part of Gowalla, as a table of users and the places that they visited."""
    if (path := _local("gowalla/visits.csv.gz")) is None:
        users, places = _synthetic("synthetic:products:0.001", "Gowalla").to_pyg().edge_index.numpy()
        return pd.DataFrame({"user": users, "place": places})[users < places]
    table = pd.read_csv(path, usecols=["user", "place"]).query("user < 3000")
    print("This is Gowalla (Cho et al. 2011): its first 3,000 users, and the places that at least 10 of them visited.")
    return table[table.groupby("place")["user"].transform("size") >= 10]
