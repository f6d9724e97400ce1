"""Check every CUDA kernel and placement against the CPU, and time the reference epoch beside PyG. Prints Markdown."""

import argparse
import traceback
import warnings

import torch
import torch_geometric

import scalegnn as sg
from benchmarks.gpu import checks, epochs
from benchmarks.processes import target


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu runs the same code on CPU tensors")
    parser.add_argument("--scale", type=float, default=1, help="of synthetic:products")
    parser.add_argument("--only", choices=("checks", "epochs"))
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, torch {torch.__version__}, PyG {torch_geometric.__version__}, {torch.get_num_threads()} threads\n")
    warnings.filterwarnings("ignore", "This model sums")
    met = []
    if arguments.only != "epochs":
        for title, check in checks.every_check(device):
            try:
                check()
                met.append(True)
            except Exception:  # go on, since time on a GPU is scarce
                met.append(False)
                print(f"FAILED: {title}\n{traceback.format_exc(limit=-4)}", flush=True)
        print(f"- {sum(met)} of {len(met)} checks against the CPU passed", flush=True)
    if arguments.only != "checks":
        ours, theirs = epochs.compare(sg.load(f"synthetic:products:{arguments.scale:g}"), device)
        print(f"- in fp32, times as fast as the fastest PyG: {theirs / ours:.3g}")
        if "H100" in name:
            met.append(target("seconds for the reference epoch", ours, most=0.5))
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
