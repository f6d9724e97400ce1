import json
import os
import signal

import pytest
import torch
from torch_geometric.nn import GraphSAGE
from typer.testing import CliRunner

import scalegnn as sg
from scalegnn.cli.app import app
from scalegnn.errors import OptionError
from scalegnn.progress import format_bytes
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
    assert "data:image/svg" in (tmp_path / "r.html").read_text()


def test_mistakes_are_refused_before_any_run():
    for options, message in [
        ({"variants": ["labour"]}, "labor"),
        ({"variants": {"a": {"lrr": 1}}}, "lr"),
        ({"checkpoint": "x"}, "keeps none"),
    ]:
        with pytest.raises(OptionError, match=message):
            sg.compare(learnable(), **options)


def test_results_and_plans_display():
    result = sage_trainer(learnable()).fit(4, eval_every=2)
    assert result.to_pandas()["loss"].to_dict() == {epoch.epoch: epoch.loss for epoch in result.epochs}
    figure = result.plot()
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[2, result.epochs[1].valid], [4, result.epochs[3].valid]]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert f"{result.valid:.4f}" in result._repr_html_()
    assert f"{format_bytes(result.peak_mapped_bytes)} mapped" in result._repr_html_()
    assert "Smallest hardware" in sg.plan(nodes=1000, edges=5000, features=8, hardware="T4")._repr_html_()
