import json
import os
import signal
import time

import numba
import pytest
import torch
from torch_geometric.nn import GraphSAGE, LabelPropagation
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app
from scalegnn.comparison.variants import chosen_variants
from scalegnn.errors import OptionError
from scalegnn.progress import format_bytes
from scalegnn.public_graph import data_of
from tests.graphs import learnable, npz_file, sage_trainer

MARKUP = "<script>alert($1$)</script>"


def test_each_variant_is_a_row_whatever_becomes_of_it(tmp_path):
    class Killed(torch.nn.Module):
        def forward(self, x, edge_index):
            os.kill(os.getpid(), signal.SIGKILL)

    graph, model = sg.load(learnable()), GraphSAGE(8, 16, 2, 4)
    graph.name, before = MARKUP, model.convs[0].lin_l.weight.clone()
    variants = {MARKUP: {"sampler": "full"}, "tight": {"memory": "10MiB"}, "killed": {"model": Killed()}}
    found = sg.compare(graph, model, variants=variants, epochs=4, quiet=True)
    assert [row.status for row in found.rows] == ["ok", "ok", "out of memory", "out of memory"]
    assert torch.equal(before, model.convs[0].lin_l.weight)
    trainer = sg.Trainer(model, graph, quiet=True)
    assert [score for _, score in found.rows[0].curve] == [epoch.valid for epoch in trainer.fit(4).epochs]
    assert found.to_pandas().loc["baseline", "test"] == trainer.evaluate("test")["accuracy"]
    found.save(tmp_path / "report.html")
    for page in ((tmp_path / "report.html").read_text(), found._repr_html_(), graph._repr_html_()):
        assert "<script" not in page
        assert "&lt;script&gt;" in page
        assert "http" not in page


def test_the_command(tmp_path):
    words = ["compare", npz_file(tmp_path / "g.npz", learnable()), "--variants", "storage,coarsened", "--hidden", 8]
    done = CliRunner().invoke(
        app, [*map(str, words), "--epochs", "2", "--out", f"{tmp_path}/r.html", "--json"], catch_exceptions=False
    )
    rows = json.loads(done.stdout)["rows"]
    assert [(row["name"], row["status"]) for row in rows] == [
        ("baseline", "ok"),
        ("streamed", "skipped"),
        ("coarsened", "ok"),
    ]
    assert (rows[2]["changes"], rows[2]["epochs"]) == ({"coarsen": 0.1, "epochs": 10}, 10)
    assert "data:image/svg" in (tmp_path / "r.html").read_text()


def test_mistakes_are_refused_before_any_run():
    for options, message in [
        ({"variants": ["labour"]}, "labor"),
        ({"variants": {"a": {"lrr": 1}}}, "lr"),
        ({"checkpoint": "x"}, "keeps none"),
        ({"eval": False}, "keeps none"),
        ({"batch_size": 8}, "give it to the sampler"),
        ({"variants": 3}, "a list of names"),
        ({"variants": [{"lr": 1}]}, "a list of names"),
        ({"variants": {"a": 3}}, "must be a dict"),
        ({"variants": {"baseline": {}}}, "another name"),
        ({"variants": {"a": {"monitor": "loss"}}}, "share one score"),
        ({"variants": {"a": {"model": "gcn"}}}, "torch.nn.Module"),
        ({"variants": {"a": {"model": lambda: None}}}, "with a graph alone"),
        ({"variants": {"a": {"seed": 3}}, "seeds": 2}, "share their seeds"),
        ({"seeds": 0}, "at least 1"),
    ]:
        with pytest.raises(OptionError, match=message):
            sg.compare(learnable(), **options)


def usual(names, **baseline):
    baseline = {"model": GraphSAGE(8, 16, 2, 4)} | baseline
    return [(one, one.settings(baseline)) for one in chosen_variants(names, data_of(sg.load(learnable())), baseline)]


def test_variants_keep_the_baselines_batches_and_seed():
    found = usual(["sgc", "sign", "labor"], sampler=sg.sampling.Neighbor([3, 2], batch_size=32), seed=5)
    assert [settings["sampler"].batch_size for _, settings in found] == [32] * 3
    assert found[2][1]["sampler"].fanout == (3, 2)
    first, same, other = (usual(["sgc"], seed=seed)[0][1]["model"].lin.weight for seed in (5, 5, 6))
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_what_the_baseline_has_is_skipped():
    found = usual(["coo", "preaggregate", "cluster", "full"], sampler=sg.sampling.Cluster(4), preaggregate=True)
    assert [one.name for one, _ in found if one.obstacle] == ["preaggregate", "cluster"]


def test_each_run_has_its_own_length():
    variants = {"same": {}, "steps": {"max_steps": 90}, "labels": {"model": LabelPropagation(3, 0.9)}}
    for baseline, expected in [({}, 10), ({"epochs": 2, "lr": 0.1}, 2)]:
        same, steps, labels = (settings for _, settings in usual(variants, **baseline))
        assert (same["epochs"], steps.get("epochs"), steps["max_steps"]) == (expected, None, 90)
        assert list(labels) == ["model"]


def test_label_propagation_is_a_baseline_too(tmp_path):
    found = sg.compare(learnable(), LabelPropagation(3, 0.9), variants=[], quiet=True)
    assert (found.rows[0].status, found.rows[0].steps, found.metric) == ("ok", 0, "accuracy")
    with pytest.raises(OptionError, match="one local file"):
        found.save("s3://graphs/report.html")


def test_a_run_that_compiled_kernels_is_made_again(tmp_path):
    class Compiles(torch.nn.Linear):
        def forward(self, x, edge_index):
            if not (mark := tmp_path / f"{os.getpid()}.run").exists():
                until = time.perf_counter() + 2 * (not any(tmp_path.glob("*.run")))
                mark.touch()
                while time.perf_counter() < until:
                    numba.njit(lambda a: a + 1)(1)
            return super().forward(x)

    assert sg.compare(learnable(), Compiles(8, 4), variants=[], epochs=1, quiet=True).rows[0].status == "ok"
    assert len(list(tmp_path.glob("*.run"))) == 2


def test_results_and_plans_display():
    result = sage_trainer(learnable()).fit(4, eval_every=2)
    assert result.to_pandas()["loss"].to_dict() == {epoch.epoch: epoch.loss for epoch in result.epochs}
    figure = result.plot()
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[2, result.epochs[1].valid], [4, result.epochs[3].valid]]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert f"{result.valid:.4f}" in result._repr_html_()
    assert f"{format_bytes(result.peak_mapped_bytes)} mapped" in result._repr_html_()
    assert "Smallest hardware" in sg.plan(nodes=1000, edges=5000, features=8, hardware="T4")._repr_html_()
