"""The stand-in notices what a GPU would get wrong, and the product's streams need each of their safeguards."""

import threading

import pytest
import torch
import torch.nn.functional as F

from scalegnn.hardware.link import Link
from tests.graphs import learnable, sage_trainer
from tests.simulated import DeviceFault, Simulation, streams, tensors


def hand_over(*, waits=True, records=True):
    with Simulation():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            made = torch.ones(3, device="cuda")
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        if records:
            made.record_stream(torch.cuda.current_stream())
        doubled = made[1:] * 2
        del made
        return doubled.tolist()


def test_a_tensor_crosses_streams_only_with_a_wait_and_record_stream():
    assert hand_over() == [2, 2]
    with pytest.raises(DeviceFault, match=r"A wait is missing: mul on the default stream.* ones on the side stream"):
        hand_over(waits=False)
    with pytest.raises(DeviceFault, match="A record_stream is missing"):
        hand_over(records=False)


def test_what_another_thread_has_waited_for_orders_nothing():
    def make():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            made.append(torch.ones(3, device="cuda"))
        side.synchronize()
        done.set()

    def use():
        with Simulation():
            threading.Thread(target=make).start()
            done.wait()
            made[0].sum()

    made, done = [], threading.Event()
    with pytest.raises(DeviceFault, match="A wait is missing"):
        use()


def test_autocast_follows_the_rules_of_cuda(simulation):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x
        assert (product.dtype, product.exp().dtype, product.sum().dtype) == (torch.bfloat16, x.dtype, x.dtype)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)


def test_the_host_and_the_device_do_not_mix_and_waits_are_counted(simulation):
    x = torch.ones(3).pin_memory().to("cuda", non_blocking=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises((RuntimeError, TypeError), match="numpy"):
        x.numpy()
    assert x.to("cuda") is x
    assert (simulation.launches, simulation.waits) == (["_to_copy"], [])
    x[x > 0].sum().item(), torch.ones(3).to("cuda")
    assert [wait.name for wait in simulation.waits] == ["index", "_local_scalar_dense", "_to_copy"]


def train(**options):
    with Simulation(devices=2) as gpu:
        sage_trainer(learnable(), batch_size=16, **options).fit(max_steps=4, eval=False)
    return gpu


@pytest.mark.parametrize("placement", ["device", "cached"])
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(streams.Stream, "wait_event", "A wait is missing"), (tensors.DeviceTensor, "record_stream", "record_stream")],
)
def test_training_fails_without_a_safeguard(owner, name, fault, placement, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises(DeviceFault, match=fault):
        train(placement=placement)


@pytest.mark.parametrize("placement", ["device", "cached"])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_run_opens_a_context_only_on_its_own_gpu(placement, prefetch):
    assert train(device="cuda:1", placement=placement, prefetch=prefetch).contexts == {1}


def test_steps_that_were_made_ahead_end_before_the_graph_can_be_freed(simulation, monkeypatch):
    made, mark = [], Link.mark
    monkeypatch.setattr(Link, "mark", lambda self: made.append(event := mark(self)) or event)
    batches = sage_trainer(learnable(), batch_size=16, placement="device").batches()
    next(batches)
    while len(made) < 3:
        threading.Event().wait(0.01)
    batches.close()
    clock = torch.cuda.current_stream().clock
    assert all(clock.get(stream, 0) >= count for stream, count in made[-1].clock.items() if not stream.is_default)
