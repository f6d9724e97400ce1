import copy
import json
import re
import shlex

import pytest
import torch
from torch_geometric.nn import GCN, MLP, GraphSAGE, LabelPropagation

import scalegnn as sg
from scalegnn.checks import parse_bytes, spell_bytes
from scalegnn.engine.run import build_run
from scalegnn.hardware import calibration
from scalegnn.hardware.memory import release_idle, resident_bytes
from scalegnn.options import SamplerOptions, TrainerOptions
from scalegnn.planning import machines, memory, rehearsal
from scalegnn.planning.work import Work
from scalegnn.public_graph import data_of
from scalegnn.sampling import Labor, Neighbor
from tests.graphs import awkward, learnable, npz_file, sage_trainer
from tests.processes import python

PRODUCTS = {"nodes": 2_449_029, "edges": 123_718_280, "features": 100, "classes": 47, "train_nodes": 196_615}
PAPERS = {"nodes": 111_059_956, "edges": 3_231_371_744, "features": 128, "classes": 172, "train_nodes": 1_207_179}
GIB = 2**30


@pytest.fixture(autouse=True)
def _fixed_rates(monkeypatch):
    rates = calibration.HostRates(2e11, {"fp32": 1e11, "bf16": 1e11}, 2e10, 1e10, 3e9, 1e6)
    monkeypatch.setattr(machines, "host_rates", lambda: rates)
    monkeypatch.setattr(rehearsal, "_SECONDS", 0.05)


@pytest.fixture(scope="module")
def graph():
    """Heavy-tailed, with no communities."""
    data, generator = awkward(nodes=40_000, edges=10, features=32), torch.Generator().manual_seed(0)
    ends = torch.multinomial(torch.randn(40_000, generator=generator).exp(), 800_000, True, generator=generator).view(
        2, -1
    )
    data.edge_index = torch.cat([ends, ends.flip(0)], dim=1)
    return sg.load(data)


@pytest.mark.parametrize("name", ["neighbor", "labor", "saint", "random-nodes", "full"])
@pytest.mark.parametrize("shares", [1, 4])
def test_batches_estimated_from_degrees_are_near_those_drawn(graph, name, shares):
    sampler = SamplerOptions(sampler=name, **{"batch_size": 200} if name in ("neighbor", "labor") else {})
    work = Work(build_run(GraphSAGE(32, 8, 2, 4), data_of(graph), TrainerOptions(), sampler))
    drawn, guessed = work.batches(shares), work.run.sampler.estimate(work.counts, 2, shares)
    assert guessed.steps == pytest.approx(drawn.steps, abs=1)
    for ours, theirs in zip(guessed.size.blocks, drawn.size.blocks, strict=True):
        assert ours == pytest.approx(theirs, rel=0.3)


def test_a_large_models_memory_covers_its_gradients_adams_state_and_the_best_weights():
    trainer = sg.Trainer(MLP([8, 1024, 1024, 4]), learnable(40), device="cpu", quiet=True)
    trainer.fit(1)
    weights, moments = list(trainer.model.parameters()), trainer.optimizer.state.values()
    held = [*weights, *(one.grad for one in weights), *(one for state in moments for one in state.values())]
    needed = sum(one.nbytes for one in held)
    planned = memory.training_bytes(Work(trainer._run), machines.this_machine(trainer.device), trainer._run.setup)[0]
    assert needed < planned < 2 * needed


def test_counts_give_a_reference_batch_and_a_place_on_a_small_card():
    plan = sg.plan(**PRODUCTS, hardware="T4")
    assert (plan.fits, plan.estimated, plan.steps, plan.config["placement"]) == (True, True, 193, "device")
    training = sg.plan(**PRODUCTS, hardware="T4", eval=False).peak_device_bytes
    assert 1.4 * GIB < training < 3 * GIB  # the graph and features are 1.39 GiB
    assert plan.peak_device_bytes > (1.39 + 2.3) * GIB  # and a layer of all nodes is 2.3
    assert not next(one for one in plan.candidates if one.name == "full").is_sound  # OGB needs about 33 GB for it
    assert "bf16" not in plan.recommended.command
    assert "one T4 holds the graph" in plan.smallest_hardware
    assert "(estimate)" in repr(plan)
    assert re.search(r"full +in \d+ micro-batches", repr(plan))


def test_the_recommended_command_has_budgets_as_they_were_typed():
    plan = sg.plan(**PRODUCTS, hardware="T4", memory="8GiB", device_memory="7500MB")
    assert "--memory 8GiB" in plan.recommended.command
    assert "--device-memory 7500MB" in plan.recommended.command


@pytest.mark.parametrize(("typed", "spelled"), [("1.5GiB", "1536MiB"), ("4096MiB", "4GiB"), ("64GB", "64GB"), (7, "7")])
def test_a_size_is_spelled_without_rounding(typed, spelled):
    assert spell_bytes(parse_bytes(typed)) == spelled
    assert parse_bytes(spelled) == parse_bytes(typed)


def test_a_graph_larger_than_the_card_is_cached_and_one_larger_than_the_host_reads_the_disk():
    small, large = (sg.plan(**PAPERS, hardware=name) for name in ("T4", "H100"))
    assert (small.config["placement"], small.bottleneck) == ("cached", "reading from disk")
    assert 0 < small.config["cached_rows"] < PAPERS["nodes"] / 4
    assert small.candidates[-1].config["feature_format"] == "fp16"
    assert any(line.startswith("More memory") for line in small.advice)
    assert large.epoch_seconds < small.epoch_seconds / 10


def test_other_techniques_are_named_when_they_are_the_answer():
    huge = sg.plan(nodes=10**10, edges=10**12, features=512, train_nodes=10**6, eval=False)
    assert any(line.startswith("Remote storage") for line in huge.advice)
    full = sg.plan(**PRODUCTS, sampler="full", hardware="T4", accumulate=1)
    assert (full.fits, full.bottleneck, full.recommended.config["sampler"]) == (False, "memory", "neighbor")
    assert any(line.startswith("Coarsening") for line in full.advice)
    wide = {**PRODUCTS, "train_nodes": 2_000_000, "model": GraphSAGE(100, 2048, 3, 47)}
    one, four = (sg.plan(**wide, hardware=name) for name in ("T4", "4xT4"))
    assert any(line.startswith("More GPUs") for line in one.advice)
    assert four.epoch_seconds < one.epoch_seconds / 2
    assert "--nprocs 4" in four.recommended.command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nodes": 5}, "all of its nodes, edges and features"),
        ({"graph": "synthetic:products:0.001", "nodes": 5}, "not both"),
        ({**PRODUCTS, "hardware": "A1000"}, "Choose from T4"),
        ({**PRODUCTS, "hardware": "T4", "precision": "bf16"}, "T4 has no bf16"),
        ({**PRODUCTS, "train_nodes": 10**9}, "cannot be 1000000000 training nodes"),
        ({**PRODUCTS, "directed": True}, "`directed` is for loading a graph"),
        ({**PRODUCTS, "batch_size": 8}, "give it to the sampler"),
        ({"graph": "synthetic:products:0.001", "split": 3}, "split"),
        ({"graph": GCN(2, 2, 2)}, "takes the graph first"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.plan(**arguments)


def test_every_kind_of_model_has_a_plan():
    class Own(GCN):
        pass

    for model in (Own(8, 8, 2, 4), sg.algorithms.SIGN(8, 8, 4), LabelPropagation(3, 0.9), GCN(8, 8, 2, 4, jk="cat")):
        before = copy.deepcopy(model.state_dict())
        plan = sg.plan(learnable(), model)
        torch.testing.assert_close(model.state_dict(), before)
        assert plan.fits
        assert plan.epoch_seconds > 0
        assert (plan.recommended.command is None) == isinstance(model, Own)
        assert json.loads(json.dumps(plan.to_dict()))["recommended"]["reasons"]


def test_a_budget_brings_micro_batches_unless_the_user_set_them(graph):
    def trainer(**options):
        release_idle()
        model, budget = GraphSAGE(32, 512, 3, 4), round(1.05 * resident_bytes()[0]) + 200 * 2**20
        return sg.Trainer(model, graph, memory=budget, device="cpu", **options)

    sage_trainer(learnable()).cost()  # so that what these import is not counted against the budget
    assert trainer()._run.setup.accumulate > 1
    with pytest.raises(sg.ScaleGNNError, match="leave out `accumulate`"):
        trainer(accumulate=1)


def test_auto_chooses_only_what_is_left_open():
    data = awkward(nodes=20_000, edges=2_000_000, features=256)

    def sampler(**options):
        return type(sg.Trainer(GraphSAGE(256, 256, 3, 4), data, device="cpu", **options)._run.sampler)

    assert (sampler(), sampler(auto=True), sampler(auto=True, sampler="neighbor")) == (Neighbor, Labor, Neighbor)
    chosen = {name: sg.plan(**PRODUCTS, hardware=name, auto=True).config["precision"] for name in ("T4", "A100")}
    assert chosen == {"T4": "fp16", "A100": "bf16"}
    assert sg.plan(**PRODUCTS, hardware="A100", auto=True, precision="fp32").config["precision"] == "fp32"


def test_the_recommended_command_runs_as_planned(tmp_path):
    path = npz_file(tmp_path / "my graph.npz", learnable())
    done = python("-m", "scalegnn", "plan", path, "--model", "gcn", "--layers", 2, "--epochs", 2, "--json")
    plan = json.loads(done.stdout)
    assert {"fits", "config", "peak_private_bytes", "epoch_seconds", "recommended"} <= plan.keys()
    run = json.loads(python("-m", *shlex.split(plan["recommended"]["command"]), "--json").stdout)
    assert (len(run["epochs"]), run["config"]["model"]["class"]) == (2, "GCN")
    assert run["config"]["trainer"]["preaggregate"] == plan["recommended"]["config"]["preaggregate"]


@pytest.mark.cold
def test_the_least_budget_that_a_refusal_names_works():
    command = ["-m", "scalegnn", "train", "synthetic:products:0.01", "--max-steps", 1, "--device", "cpu", "--json"]
    assert python(*command).returncode == 0  # compiling and importing are done once
    refusal = python(*command, "--memory", "100MiB")
    assert refusal.returncode == 2
    least = int(re.search(r"at least (\d+)MiB", refusal.stderr)[1])
    done = python(*command, "--memory", f"{least}MiB")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["test"] is not None
