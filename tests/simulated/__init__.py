"""A strict stand-in for CUDA GPUs, which computes on the CPU.

    with Simulation(devices=2) as gpu:
        sg.Trainer(model, graph).fit(1)  # torch.cuda.is_available() is true, so this takes the CUDA path
    gpu.launches, gpu.waits, gpu.contexts

As on CUDA, its tensors have no NumPy view, do not mix with the host's, and follow CUDA's autocast rules. Unlike CUDA,
it reports every access that streams and events leave unordered, and every missing `record_stream`, however the
timing happens to fall. It records and replays CUDA graphs.
`python -m tests.simulated MODULE ARGUMENTS` runs a whole program on it.
"""

from tests.simulated.simulation import Simulation
from tests.simulated.streams import DeviceFault

__all__ = ["DeviceFault", "Simulation"]
