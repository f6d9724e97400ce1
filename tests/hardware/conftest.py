import pytest
import torch

from scalegnn.training import assembly
from tests import simulated


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setattr(
        assembly, "choose_device", lambda asked, *more: torch.device("cpu") if asked == "cpu" else simulated.DEVICE
    )
    with simulated.Simulation() as mode:
        yield mode


@pytest.fixture(params=["cpu", "simulated", "cuda", "mps"])
def on_device(request):
    """Trainer options for the tensor path: on CPU tensors, on a stand-in for a GPU, or on a real one."""
    if request.param == "simulated":
        request.getfixturevalue("simulation")
        return {"prefetch": 0, "quiet": True}
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"needs a {request.param} device")
    return {"device": request.param, "quiet": True}
