"""The part that starts NCCL, with a rank for each GPU. The stand-in has two GPUs, and gloo in NCCL's place."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import scalegnn as sg
from benchmarks.gpu import agreement, models
from benchmarks.gpu.agreement import Case, Outcome
from benchmarks.gpu.run import Run, require


def _one_rank(run: Run) -> None:
    """A Trainer reduces nothing when it is alone, so this calls the collective and DDP itself."""
    graph = sg.load(f"synthetic:products:{Case.scale:g}")
    data, host = graph.to_pyg(), models.build("sage", graph, hidden=32, layers=2, dropout=0)
    backend = "cpu:gloo,cuda:nccl" if run.is_real_gpu else "gloo"
    with run.check(f"one rank reduces a tensor and DDP's gradients over {backend}"):
        with run.on_device():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            try:
                numbers = torch.arange(1000.0, device=run.device)
                dist.all_reduce(numbers)
                require(numbers.tolist() == list(range(1000)), "The sum over one rank changed its tensor.")
                model = DistributedDataParallel(copy.deepcopy(host).to(run.device))
                model(data.x.to(run.device), data.edge_index.to(run.device)).square().mean().backward()
                gradients = [parameter.grad.cpu() for parameter in model.parameters()]
            finally:
                dist.destroy_process_group()
        host(data.x, data.edge_index).square().mean().backward()
        for found, (name, parameter) in zip(gradients, host.named_parameters(), strict=True):
            agreement.require_close(f"gradients of {name}", found, parameter.grad, 0.01)


def _on_each_rank(run: Run, cases: list[Case]) -> tuple[list[Outcome], list[bool]]:
    """This rank's outcomes, and for every rank whether it has a context on GPU 0."""
    size, kind = sg.distributed.world_size(), torch.device(run.device).type
    with run.on_device(devices=size) as gpu:
        outcomes = [agreement.train(case, kind) for case in cases]
    has_context = 0 in gpu.contexts if run.simulated else run.is_cuda and torch._C._cuda_hasPrimaryContext(0)
    contexts = [False] * size
    dist.all_gather_object(contexts, has_context, dist.new_group(backend="gloo"))
    return outcomes, contexts


def _several_ranks(run: Run, size: int) -> None:
    cases = {"gradients in fp32": Case(), "gradients with cached features": Case(placement="cached")}
    if run.is_cuda:
        too_few = sg.sampling.Neighbor([10, 5], batch_size=size - 1)
        cases["gradients in fp16, when a rank has no seeds"] = Case(precision="fp16", sampler=too_few)
    if run.can_capture:
        cases["gradients of captured steps"] = Case(capture=True)
    outcomes, contexts = sg.distributed.launch(_on_each_rank, size, args=(run, list(cases.values())))
    for (title, case), found in zip(cases.items(), outcomes, strict=True):
        with run.check(f"{size} ranks, {title}") as findings:
            findings.update(agreement.compare(found, agreement.train(case.on_host(), "cpu"), case.precision))
    if run.is_cuda:
        with run.check(f"{size} ranks, only the first has a context on GPU 0"):
            holders = [rank for rank, has_context in enumerate(contexts) if has_context]
            require(holders == [0], f"The ranks with a context on GPU 0 are {holders}.")


def ranks(run: Run) -> None:
    _one_rank(run)
    size = torch.cuda.device_count() if run.is_real_gpu else 2
    if size > 1:
        _several_ranks(run, size)
