import json
import random

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, LabelPropagation, to_hetero

import scalegnn as sg
from scalegnn.errors import OptionError
from scalegnn.training import limits
from tests.graphs import learnable
from tests.links.graphs import communities


def build(graph):
    return GraphSAGE(graph.num_features, 8, 2, graph.num_classes or 8)


def test_each_seed_is_the_run_that_a_trainer_makes_with_it(tmp_path):
    graph, before = sg.load(learnable()), (torch.get_rng_state(), random.getstate())
    found = sg.experiment(graph, build, seeds=3, seed=4, epochs=2, checkpoint=tmp_path / "kept", quiet=True)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    expected = []
    for seed in (4, 5, 6):
        torch.manual_seed(seed)
        trainer = sg.Trainer(build(graph), graph, seed=seed, quiet=True)
        expected.append([trainer.fit(2).valid, trainer.evaluate("test")["accuracy"]])
    assert found.to_pandas()[["valid", "test"]].to_numpy().tolist() == expected
    assert [found.valid_mean, found.test_mean] == pytest.approx(np.mean(expected, 0))
    assert [found.valid_std, found.test_std] == pytest.approx(np.std(expected, 0, ddof=1))
    assert found.test_std > 0
    assert sorted(one.name for one in (tmp_path / "kept").iterdir()) == ["seed-4", "seed-5", "seed-6"]
    assert f"{found.test_mean:.4f} ± {found.test_std:.4f}" in str(found)
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_module_and_a_decoder_are_copied_for_each_seed():
    class Bilinear(torch.nn.Bilinear):
        def forward(self, sources, targets):
            return super().forward(sources, targets)[:, 0]

    model, decoder = GraphSAGE(10, 8, 2), Bilinear(8, 8, 1)
    before = [one.clone() for one in (*model.parameters(), *decoder.parameters())]
    options = {"task": "link", "decoder": decoder, "max_steps": 2, "quiet": True}
    with pytest.warns(sg.ScaleGNNWarning, match="give a function"):
        both = sg.experiment(communities(), model, seeds=2, baselines=True, **options)
    assert all(map(torch.equal, before, (*model.parameters(), *decoder.parameters())))
    alone = sg.experiment(communities(), model, seeds=1, seed=1, **options)
    assert (alone.runs[0]["loss"], alone.test_std) == (both.runs[1]["loss"], None)
    assert "baseline of its own" in both.baselines["features alone"]["note"]


def test_a_lazy_typed_model_is_sized_for_the_features_that_a_bare_type_gets():
    data = HeteroData(paper={"x": torch.randn(30, 5), "y": torch.arange(30) % 3}, author={"num_nodes": 10})
    data["author", "writes", "paper"].edge_index = edges = torch.stack([torch.arange(30) % 10, torch.arange(30)])
    data["paper", "by", "author"].edge_index = edges.flip(0)
    model = to_hetero(GraphSAGE(-1, 8, 2, 3), data.metadata())
    assert len(sg.experiment(data, model, seeds=2, epochs=1, quiet=True).runs) == 2


def test_the_baselines_see_only_the_features_and_only_the_edges(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EPOCHS", 30)
    data = learnable()
    data.x = torch.randn(400, 8)
    found = sg.experiment(data, build, seeds=1, baselines=True, epochs=1, quiet=True)
    spread = sg.Trainer(LabelPropagation(50, 0.9), data, quiet=True).evaluate("test")["accuracy"]
    assert found.baselines["label propagation"]["test_mean"] == spread > 0.95
    assert found.baselines["features alone"]["test_mean"] < 0.45
    assert [line.get_label() for line in found.plot().axes[0].lines] == ["seed 0", *found.baselines]

    data.y = 1000 + 50 * data.x[:, 0]
    found = sg.experiment(data, build, seeds=1, baselines=True, epochs=1, quiet=True)
    assert found.baselines["features alone"]["test_mean"] > 0.8
    assert found.baselines["label propagation"]["test_mean"] is None
    assert "label propagation: " in str(found)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (build, {"seeds": 0}, "at least 1"),
        (build, {"seed": "a"}, "whole number"),
        (build, {"lrr": 1}, "Did you mean 'lr'"),
        ("gcn", {}, "or a function of the graph"),
        (lambda: None, {}, "with a graph alone"),
    ],
)
def test_mistakes_are_refused(model, options, message):
    with pytest.raises(OptionError, match=message):
        sg.experiment(learnable(), model, **options)
