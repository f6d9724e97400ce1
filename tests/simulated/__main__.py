"""`python -m tests.simulated scalegnn train ...` runs a module on the stand-in, with a GPU for each local rank."""

import os
import runpy
import sys

from tests.simulated import Simulation

sys.argv = sys.argv[1:]
with Simulation(devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1"))):
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:  # an ordinary end must still reach the stand-in's last check
        if ending.code:
            raise
