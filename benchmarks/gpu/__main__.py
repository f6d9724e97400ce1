"""Time the reference epoch, check the GPU against the CPU, and time other models beside PyG, all within 8 minutes."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu import parts, report
from benchmarks.gpu.processes import run_stages
from benchmarks.gpu.run import Settings

_SIMULATED_SCALE, _SIMULATED_DEADLINE = 0.002, 2 * parts.DEADLINE


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    names = ["checks", "epochs", *(part.name for part in parts.PARTS)]
    parser.add_argument("--device", default="cuda", help="cpu runs the same code on CPU tensors")
    parser.add_argument("--simulated", action="store_true", help="run on the tests' stand-in for a GPU, with no times")
    parser.add_argument("--scale", type=_positive, help=f"of synthetic:products (1, or {_SIMULATED_SCALE} simulated)")
    parser.add_argument("--only", nargs="+", choices=names, metavar="PART", help=f"any of: {', '.join(names)}")
    parser.add_argument(
        "--deadline",
        type=_positive,
        help=f"seconds for the whole run ({parts.DEADLINE}, or {_SIMULATED_DEADLINE} simulated); "
        "a later one lengthens each part's limit too",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the folder for the results (runs/gpu)")
    parser.add_argument("--json", action="store_true", help="print one JSON document, and not Markdown")
    arguments = parser.parse_args()
    if arguments.simulated and arguments.device not in ("cuda", "cuda:0"):
        parser.error("--simulated stands in for cuda:0, so leave out --device")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {arguments.out} for the results: {error.strerror}")
    if arguments.device.startswith("cuda") and not arguments.simulated:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no GPU. Use --simulated, or --device cpu")
    return arguments


def main() -> int:
    start, arguments = time.monotonic(), _arguments()
    scale, deadline = (_SIMULATED_SCALE, _SIMULATED_DEADLINE) if arguments.simulated else (1, parts.DEADLINE)
    deadline = arguments.deadline or deadline
    settings = Settings(
        device=arguments.device,
        scale=arguments.scale or scale,
        simulated=arguments.simulated,
        out=str(arguments.out.resolve()),
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the parts are ended too
    stages = parts.stages(arguments.only, deadline, timed=not settings.simulated)
    run_stages(stages, settings, deadline - (time.monotonic() - start))  # importing torch has taken some
    results = report.collect(settings)
    print(json.dumps(results, indent=1) if arguments.json else report.markdown(results))
    return 0 if results["ok"] else 1


if __name__ == "__main__":
    raise SystemExit(main())
