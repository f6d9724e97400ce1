"""Does three jobs with the installed `scalegnn` command, in the working folder: from tables to predictions.

The command's own script runs in this process, so torch is imported and the kernels are compiled only once.
"""

import io
import json
import runpy
import sys
import sysconfig
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import scalegnn

OWN_MODEL = """
import torch
from torch_geometric.nn import SAGEConv


class Net(torch.nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.first, self.second = SAGEConv(graph.num_features, 16), SAGEConv(16, graph.num_classes)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)
"""
TYPED_GRAPH = """
nodes:
  person: {table: people.csv, id: person, label: team}
edges:
  - {table: visits.csv, src: person, dst: place}
"""
TEAMS, PEOPLE, PLACES = 4, 200, 100


def run(line):
    script = Path(sysconfig.get_path("scripts"), "scalegnn")
    sys.argv = [str(script), *line.split(), "--json"]
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise
    return json.loads(printed.getvalue())


def write_tables():
    """People know their own team, and visit its places. Their features are a noisy view of the team."""
    random, ids = np.random.default_rng(0), np.arange(PEOPLE)
    people = pd.DataFrame(np.eye(TEAMS)[ids % TEAMS] + random.normal(0, 0.5, (PEOPLE, TEAMS))).add_prefix("x")
    people.assign(person=[f"p{k}" for k in ids], team=[f"t{k % TEAMS}" for k in ids]).to_csv("people.csv", index=False)
    for name, column, prefix, count in [("knows", "friend", "p", PEOPLE), ("visits", "place", "q", PLACES)]:
        sources = ids.repeat(12)
        targets = random.integers(count // TEAMS, size=len(sources)) * TEAMS + sources % TEAMS
        edges = pd.DataFrame({"person": [f"p{k}" for k in sources], column: [f"{prefix}{k}" for k in targets]})
        edges.drop_duplicates().to_csv(f"{name}.csv", index=False)


def check_teams(path):
    teams = pd.read_csv("people.csv").merge(pd.read_csv(path), left_on="person", right_on="id")
    assert len(teams) == PEOPLE
    assert (teams["prediction"] == teams["team"]).mean() > 0.9


def own_model_on_own_tables():
    Path("net.py").write_text(OWN_MODEL)
    run("import --edges knows.csv --nodes people.csv --id person --label team --to own.graph")
    run("train own.graph --model net.py:Net --lr 0.02 --epochs 20 --quiet --out own.run")
    run("predict own.run --model net.py:Net --out own.csv")
    check_teams("own.csv")


def typed_graph():
    Path("graph.yaml").write_text(TYPED_GRAPH)
    assert set(run("import graph.yaml --to typed.graph")["node_types"]) == {"person", "place"}
    run("train typed.graph --hidden 16 --layers 2 --lr 0.02 --epochs 20 --quiet --out typed.run")
    run("predict typed.run --out typed.csv")
    check_teams("typed.csv")


def recommendations():
    run("import --edges visits.csv --task link --bipartite --to visits.graph")
    result = run("train visits.graph --epochs 3 --quiet --out visits.run")
    assert result["test"] > 2 * result["baseline"]["test"]
    run("predict visits.run --top 5 --out top.csv")
    assert pd.read_csv("top.csv").groupby("source").size().tolist() == [5] * PEOPLE


if __name__ == "__main__":
    assert Path(scalegnn.__file__).is_relative_to(sysconfig.get_path("purelib")), f"Not installed: {scalegnn.__file__}"
    write_tables()
    own_model_on_own_tables()
    typed_graph()
    recommendations()
    print(f"Did all three jobs on torch {torch.__version__}.")
