"""What the stand-in GPU catches at a launch of Triton."""

import random

import numpy as np
import pytest
import torch

from scalegnn.kernels import tensor_products, triton_examples
from scalegnn.kernels.triton_support import declared_kernels, verdicts
from tests.kernels.test_triton import needs_triton
from tests.simulated import DeviceFault, Simulation

pytestmark = [needs_triton, pytest.mark.filterwarnings("error::scalegnn.errors.ScaleGNNWarning")]


def operands(device="cuda:0"):
    """A matrix with a hub, and rows for it to multiply."""
    return [tensor.to(device) for tensor in next(triton_examples.spmm())[:4]]


def test_a_product_is_one_launch_and_no_wait():
    expected = tensor_products.spmm(*operands("cpu"))
    with Simulation(devices=2) as gpu:
        there = operands("cuda:1")
        tensor_products.spmm(*there)
        gpu.launches.clear()
        gpu.waits.clear()
        out = tensor_products.spmm(*there)
        assert (gpu.launches, gpu.waits, gpu.contexts) == (["spmm_kernel"], [], {1})
        assert torch.equal(out.cpu(), expected)


def test_a_host_tensor_is_caught():
    with pytest.raises(DeviceFault, match="`values` of spmm_kernel is a host tensor"), Simulation():  # noqa: PT012
        indptr, indices, values, x = operands()
        tensor_products.spmm(indptr, indices, values.cpu(), x)


def test_a_tensor_on_another_device_is_caught():
    with pytest.raises(DeviceFault, match="`x` of spmm_kernel is on cuda:1"), Simulation(devices=2):
        tensor_products.spmm(*operands()[:3], operands("cuda:1")[3])


def test_a_tensor_that_is_not_contiguous_is_caught():
    with Simulation():
        *matrix, x = operands()
        assert torch.equal(tensor_products.spmm(*matrix, x[:, :7]), tensor_products.spmm(*matrix, x)[:, :7])
        with pytest.raises(ValueError, match="`x` of spmm_kernel is not contiguous"):
            declared_kernels()["spmm"].launcher(*matrix, x[:, :7], torch.float32)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"groups": 25, "WIDE": 128}, "missing 1 required positional argument: 'GROUP'"),
        ({"groups": 25, "GROUP": 4, "WIDE": 128, "TALL": 2}, "TALL"),
        ({"groups": "25", "GROUP": 4, "WIDE": 128}, "str"),
    ],
)
def test_a_wrong_argument_list_is_caught(sizes, message, monkeypatch):
    monkeypatch.setattr("scalegnn.kernels.triton_products.width_arguments", lambda *_: sizes)
    with pytest.raises(DeviceFault, match=message), Simulation():
        tensor_products.spmm(*operands())


@pytest.mark.parametrize("racing", ["input", "output"])
def test_a_launch_is_checked_for_races(racing):
    with pytest.raises(DeviceFault, match=r"A wait is missing.*spmm_kernel"), Simulation():  # noqa: PT012
        there = operands()
        with torch.cuda.stream(torch.cuda.Stream()):
            out = tensor_products.spmm(*there)
        if racing == "input":
            there[3].zero_()
        else:
            out.sum()


def test_each_stream_has_counters_of_its_own():
    with Simulation():
        there = operands()
        first = tensor_products.spmm(*there)
        with torch.cuda.stream(torch.cuda.Stream()):
            second = tensor_products.spmm(*there)
        torch.cuda.synchronize()
        assert torch.equal(first, second)


def test_checking_every_kernel_draws_no_random_numbers():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    with Simulation() as gpu:
        assert verdicts("cuda", again=True) == dict.fromkeys(declared_kernels())
    assert gpu.launches.count("spmm_kernel") == len(list(triton_examples.spmm()))
    assert states() == before
