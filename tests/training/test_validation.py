"""Validation works out what depends only on the graph once."""

import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch_geometric.nn import GAT, GCN, GraphSAGE

import scalegnn as sg
from scalegnn.hardware.link import Link
from scalegnn.hardware.memory import resident_bytes
from tests.graphs import awkward
from tests.simulated import Simulation

# The functions that find nodes, order them, cut them into chunks, or take their edges and labels.
ABOUT_THE_GRAPH = {"reach", "neighbourly_order", "degrees", "cumsum", "searchsorted", "sort", "unique", "isin"}
ABOUT_THE_GRAPH |= {"labelled", "sample_rows", "relabel"}
MODELS = {
    "sage": lambda: GraphSAGE(20, 8, 3, 4),
    "gcn with jumps": lambda: GCN(20, 8, 2, 4, jk="cat"),
    "gat": lambda: GAT(20, 8, 2, 4, heads=2),
}


@contextmanager
def host_calls():
    """The names of NumPy's functions and ours that are called, apart from those that work on a device."""

    def note(frame, event, argument):
        if event == "call" and not any(word in frame.f_code.co_filename for word in ("tensor_", "triton", "torch")):
            names.add(frame.f_code.co_name)

    names = set()
    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("placement", ["host", "device", "cached"])
@pytest.mark.parametrize("fanout", [None, 2])
def test_a_second_validation_repeats_no_work_on_the_host(name, placement, fanout, monkeypatch):
    monkeypatch.setattr("scalegnn.inference.plan._LEAST_NODES_TO_ORDER", 0)
    model, data = MODELS[name](), awkward()
    options = {"eval_fanout": fanout and [fanout] * model.num_layers, "placement": placement, "quiet": True}
    with nullcontext() if placement == "host" else Simulation():
        trainer = sg.Trainer(model, data, device="cpu" if placement == "host" else "cuda", **options)
        with host_calls() as first:
            trainer.evaluate("valid")
        trainer.fit(1, eval=False)
        with host_calls() as second:
            scores = trainer.evaluate("valid")
        out = trainer.predict(data.val_mask, fanout=options["eval_fanout"])
    assert first & ABOUT_THE_GRAPH
    assert second & ABOUT_THE_GRAPH <= ({"searchsorted"} if fanout else set())
    assert scores["loss"] == pytest.approx(float(torch.nn.functional.cross_entropy(out, data.y[data.val_mask])))


@pytest.mark.parametrize("name", MODELS)
def test_a_second_validation_sends_nothing_to_a_device_that_holds_the_graph(name, monkeypatch):
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda self, tensor: sent.append(tensor.shape) or send(self, tensor))
    with Simulation():
        trainer = sg.Trainer(MODELS[name](), awkward(), placement="device", quiet=True)
        first = trainer.evaluate("valid")
        assert sent
        sent.clear()
        assert trainer.evaluate("valid") == first
    assert not sent


def test_a_budget_with_room_to_spare_keeps_the_nodes_too():
    trainer = sg.Trainer(MODELS["sage"](), awkward(), device="cpu", memory=2 * resident_bytes()[0] + 2**30, quiet=True)
    first = trainer.evaluate("valid")
    with host_calls() as second:
        assert trainer.evaluate("valid") == first
    assert not second & {"reach", "degrees", "labelled"}
