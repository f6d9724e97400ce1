"""The process of one part: `python -m benchmarks.gpu.worker PART SETTINGS`, both as JSON."""

import atexit
import faulthandler
import gc
import json
import pkgutil
import signal
import sys
import warnings

from benchmarks.gpu.parts import Part
from benchmarks.gpu.run import Run, Settings


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # a part that hangs leaves its stack in the log
    part, settings = Part(**json.loads(sys.argv[1])), Settings(**json.loads(sys.argv[2]))
    function, run = pkgutil.resolve_name(part.function), Run(settings, part.name)
    gc.freeze()  # or each collection of garbage would go through all of torch and PyG
    atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked
    warnings.filterwarnings("ignore", "This model sums")
    function(run, *part.arguments)
    if run.is_real_gpu:  # a kernel can also be replaced later, when it is compiled for another type or width
        from benchmarks.gpu.checks import no_kernel_replaced

        no_kernel_replaced(run)
    run.record("end")


if __name__ == "__main__":
    main()
