import pytest
import torch

from tests.simulated import Simulation


@pytest.fixture
def simulation():
    with Simulation() as gpu:
        yield gpu


@pytest.fixture(params=["cpu", "simulated", "cuda", "mps"])
def on_device(request):
    """Trainer options for the tensor path: on CPU tensors, on a stand-in for a GPU, or on a real one."""
    if request.param == "simulated":
        request.getfixturevalue("simulation")
        return {"device": "cuda", "quiet": True}
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"needs a {request.param} device")
    return {"device": request.param, "quiet": True}
