"""The techniques together: every pair on each kind of job, and each model with each sampler, source and task."""

import json
import re
import subprocess
import sys
import time
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest
import torch

import scalegnn as sg
from scalegnn.algorithms.models import build_model
from scalegnn.options import MODELS, REPRESENTATIONS, SAMPLERS, TASKS, ModelOptions
from scalegnn.public_graph import data_of
from tests.cli.conftest import cli  # noqa: F401
from tests.graphs import learnable, npz_file
from tests.processes import kill_with_descendants, python
from tests.technique_pairs import JOBS, PAIRS, TECHNIQUES, outcomes

MANUAL = Path(__file__).parents[1] / "docs/combinations.md"


@cache
def in_the_manual():
    """For each pair in its tables, the jobs on which it trains."""
    cells = {}
    for table in re.findall(r"(?m)^\| \|.*\n(?:\|.*\n)+", MANUAL.read_text(encoding="utf-8")):
        header, _, *rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        cells |= {(one, row[0]): cell for row in rows for one, cell in zip(header[1:], row[1:], strict=True) if cell}
    assert cells.keys() == set(PAIRS)
    return {
        pair: {job for letter, job in JOBS.items() if cell == "all" or letter in cell} for pair, cell in cells.items()
    }


def assert_as_in_the_manual(job, found):
    """`found` has each pair's reason for its refusal, or its losses before and after training."""
    trained = {pair: losses for pair, losses in found.items() if not isinstance(losses, str)}
    assert set(trained) == {pair for pair in found if job in in_the_manual()[pair]}
    assert {pair: losses for pair, losses in trained.items() if not losses[1] < losses[0]} == {}
    assert [reason for reason in found.values() if isinstance(reason, str) and len(reason.split()) < 8] == []


@pytest.mark.parametrize("technique", [name for name in TECHNIQUES if name != "ranks"])
@pytest.mark.parametrize("job", JOBS.values())
def test_each_pair_of_techniques_lowers_its_loss_or_is_refused(job, technique, tmp_path):
    chosen = [pair for pair in PAIRS if pair[1] == technique and "ranks" not in pair]
    assert_as_in_the_manual(job, outcomes(job, chosen, tmp_path))


def test_each_technique_on_two_ranks(tmp_path):
    """A refusal would end the launch, so the techniques that a job refuses by themselves stay out of it."""
    chosen = {job: [] for job in JOBS.values()}
    for pair in (pair for pair in PAIRS if "ranks" in pair):
        other = pair[0] if pair[1] == "ranks" else pair[1]
        assert in_the_manual()[pair] == in_the_manual()[other, other]
        for job in in_the_manual()[pair]:
            chosen[job].append(pair)
    found = sg.distributed.launch(lambda: {job: outcomes(job, chosen[job], tmp_path) for job in chosen}, 2)
    for job in chosen:
        assert_as_in_the_manual(job, found[job])


SOURCES = ("memory", "stored", "sparse", "streamed", "stores", "tables", "coarse")
OF_OTHER_GRAPHS = {"rgcn": "is for typed graphs", "hgt": "is for typed graphs", "lightgcn": "predicts links"}
AXES = [model for model in MODELS if model not in OF_OTHER_GRAPHS], SAMPLERS, SOURCES, REPRESENTATIONS, TASKS
USUAL = "sage", "neighbor", "memory", "csr", "multiclass"


def pairs():
    """Each pair by itself, with the usual value on the other axes, so that no refusal hides another pair."""
    found = set()
    for one, other in combinations(range(len(AXES)), 2):
        for values in product(AXES[one], AXES[other]):
            found.add(tuple({**dict(enumerate(USUAL)), one: values[0], other: values[1]}.values()))
    return sorted(found)


def graph_from(source, task, folder):
    data = learnable(200)
    data.x = data.x.repeat(1, 8)
    data.y = {
        "multiclass": data.y,
        "binary": data.y % 2,
        "multilabel": torch.eye(4)[data.y],
        "regression": data.y + 0.5,
    }[task]
    graph = sg.load(data, feature_format="sparse" if source == "sparse" else None)
    if source == "tables":
        nodes = {"id": [f"n{k}" for k in range(200)], "x": data.x.tolist()}
        nodes |= {f"y{k}": column.tolist() for k, column in enumerate(data.y.view(200, -1).T)}
        edges = [(f"n{a}", f"n{b}") for a, b in data.edge_index.T.tolist()]
        return sg.datasets.from_tables(edges, nodes, label=list(nodes)[2:], task=task, quiet=True)
    if source in ("stored", "streamed"):
        sg.sampling.reorder(graph, folder / "graph", parts=8)
        return sg.load(folder / "graph", cache_size=55_000 if source == "streamed" else None)
    if source == "coarse":
        return sg.coarsening.coarsen(graph, 0.5, quiet=True)
    return sg.load(graph.to_pyg_stores(), cache_size=9000) if source == "stores" else graph


def is_refused(model, sampler, source, representation, task):
    edgeless = model in ("mlp", "sgc", "sign", "label-propagation")
    return (
        (edgeless and representation != "csr")
        or (model == "label-propagation" and (sampler != "neighbor" or task in ("multilabel", "regression")))
        or (
            source == "streamed"
            and (model in ("sgc", "sign", "label-propagation") or sampler in ("saint", "random-nodes", "full"))
        )
        or (representation == "sparse-tensor" and not sys.modules["torch_geometric"].typing.WITH_TORCH_SPARSE)
    )


@pytest.mark.parametrize("case", pairs(), ids="+".join)
@pytest.mark.filterwarnings("ignore::scalegnn.ScaleGNNWarning")
def test_each_pair_trains_or_is_refused_with_a_reason(case, tmp_path):
    name, sampler, source, representation, task = case
    graph = graph_from(source, task, tmp_path)
    small = {"hidden": 8, "layers": 2, "dropout": 0} if name not in ("sgc", "label-propagation") else {}
    model = build_model(ModelOptions(model=name, **small), graph.num_features, graph.num_classes)
    options = {"sampler": sampler, "representation": None if representation == "csr" else representation, "quiet": True}
    if is_refused(*case):
        with pytest.raises(sg.ScaleGNNError, match=r"(\S+ ){6}"):
            sg.Trainer(model, graph, **options)
        return
    if name == "label-propagation":
        trainer = sg.Trainer(model, graph, **options)
        assert trainer.fit().valid > 0.9
    else:
        trainer, error = sg.Trainer(model, graph, **options), "rmse" if task == "regression" else "loss"
        before = trainer.evaluate("train")[error]
        assert trainer.fit(max_steps=4, eval_every=4).valid is not None
        assert trainer.evaluate("train")[error] < before
    assert trainer.predict().isfinite().all()


@pytest.mark.parametrize(("model", "reason"), OF_OTHER_GRAPHS.items())
def test_a_model_for_another_kind_of_graph_is_refused(cli, model, reason):  # noqa: F811
    assert reason in cli("train", "graph.npz", "--model", model, status=2)


def test_a_coarse_fp16_graph_on_s3_by_clusters_on_two_ranks_killed_and_resumed(s3, tmp_path):
    graph = sg.load(npz_file(tmp_path / "graph.npz", learnable(2000)), feature_format="fp16")
    sg.coarsening.coarsen(graph, 0.2).save(s3.url)
    assert data_of(sg.load(s3.url)).features.format == "fp16"

    def line(run):
        flags = "--sampler cluster --parts 16 --parts-per-batch 4 --hidden 16 --layers 2 --epochs 25 --nprocs 2 --json"
        return [
            "-m",
            "scalegnn",
            "train",
            s3.url,
            *flags.split(),
            "--checkpoint-steps",
            "3",
            "--resume",
            "--out",
            str(run),
        ]

    whole = json.loads(python(*line(tmp_path / "whole")).stdout)
    with subprocess.Popen([sys.executable, *line(run := tmp_path / "broken")], stderr=subprocess.DEVNULL) as process:
        while not list(run.glob("checkpoints/checkpoint-*")) and process.poll() is None:
            time.sleep(0.01)
        kill_with_descendants(process.pid)
    assert not (run / "config.json").exists()
    done = python(*line(run))
    assert "goes on from step" in done.stderr
    assert json.loads(done.stdout)["test"] == whole["test"] > 0.9
    assert (run / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
