"""`python -m tests.simulated scalegnn train ...` runs a module on the stand-in, with a GPU for each local rank."""

import os
import runpy
import sys

from tests.simulated import Simulation

sys.argv = sys.argv[1:]
with Simulation(devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) as gpu:
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:  # an ordinary end must still reach the stand-in's last check
        if ending.code:
            raise
kernels = ", ".join(f"{name} {count}" for name, count in sorted(gpu.triton_launches.items())) or "none"
print(f"The stand-in counted {len(gpu.launches)} launches. Triton's: {kernels}.", file=sys.stderr)
