"""`capture=True`: sampling and the Program's two passes are recorded as CUDA graphs, and replayed for each batch.

The loss, the ranks' reduction and the optimiser stay outside the graphs. They are few launches, and so any loss,
optimiser, scheduler or batch size works as it does otherwise.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from scalegnn.algorithms.program import Inputs, Program
from scalegnn.algorithms.recording.calling import unwrapped
from scalegnn.algorithms.recording.calls import leaves
from scalegnn.algorithms.row_steps import has_hooks
from scalegnn.engine.feed import Feed
from scalegnn.engine.run import Run
from scalegnn.graph.blocks import Size
from scalegnn.graph.sets import NODES
from scalegnn.hardware.devices import forked_generators, is_out_of_memory, release_all
from scalegnn.hardware.features import DeviceFeatures
from scalegnn.hardware.replay import NotReplayableError, RecordedPass, trained_parameters, with_new_leaves
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.tensor_indices import MOST_TRITON_FANOUT
from scalegnn.kernels.tensor_padding import pad_edges
from scalegnn.progress import warn
from scalegnn.sampling.fixed_shapes import DeferredSample, FixedShapes, PaddedSampler
from scalegnn.sampling.neighbor import with_fixed_shapes

# How far a replay may be from the ordinary pass, relative to its size. Both round alike, but add up in other orders.
_TOLERANCES = {"fp32": 2e-3, "tf32": 0.02, "fp16": 0.02, "bf16": 0.05}
# A gradient that nearly cancels out, as that of a bias before a norm does, is measured against this share of all.
_FLOOR = 0.01
# A recording takes as long as many steps. After the first few, each must be earned by so many replays.
_FREE_RECORDINGS, _REPLAYS_A_RECORDING = 8, 50
# Looking for changes to the model takes the host longer than all else in a step. So after this many steps without one,
# it looks only when a callback may have run.
_WATCHED_STEPS = 32


def _obstacle(run: Run, feed: Feed) -> str | None:
    """What rules capture out before it is tried."""
    program = run.program
    if run.device.type != "cuda":
        return f"CUDA graphs need a CUDA device, and this run is on {run.device}"
    if program.whole_model:
        return "the model runs whole, on subgraphs of changing sizes. `explain()` says why"
    if run.graph.schema is not None:
        return "the graph is typed, and each type's share of a batch changes from step to step"
    if run.embeddings:
        return "each step updates other rows of the `node_embeddings`"
    if run.graph.coarsening is not None:
        return "the graph is a coarse one"
    if program.edges.needs_ids:
        return "the model reads edge features, edge types or both directions of the edges, which lie on the host"
    if not program.representation.fused:
        return f"the representation is {program.representation.name}, and not csr"
    if feed.placement.name != "device" or not all(isinstance(one, DeviceFeatures) for one in feed.tables()):
        return "the graph or its features are not all on the device. That takes placement='device', and float features"
    if with_fixed_shapes(run.schedule) is None:
        return (
            f"the batches of {run.sampler} have no fixed shape. That takes unweighted neighbor or labor sampling, with "
            f"a fan-out from 1 to {MOST_TRITON_FANOUT} for each layer"
        )
    if reason := pad_edges.verdict(run.device):
        return f"it needs Triton's kernels ({reason})"
    return None


def _host_values(program: Program) -> list[object]:
    """All that a recording freezes: the settings of the model and of its calls, and where its tensors lie."""
    found: list[object] = [torch.are_deterministic_algorithms_enabled(), has_hooks(unwrapped(program.model))]
    values = [
        *leaves([call.arguments for call in program.calls]),
        *program.model.parameters(),
        *program.model.buffers(),
    ]
    values += [value for module in program.model.modules() for value in vars(module).values()]
    for value in values:
        if isinstance(value, int | float | str):
            found.append(repr(value))  # NaN equals itself this way
        elif isinstance(value, Tensor) and not is_lazy(value):
            found.append(value.item() if value.is_cpu and not value.dim() else (value.data_ptr(), value.requires_grad))
    return found


@contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the random state, and buffers such as batch norm's."""
    buffers = [(one, one.clone()) for one in model.buffers() if not is_lazy(one)]
    try:
        with forked_generators(device):
            yield
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


@dataclass(frozen=True)
class _Outcome:
    """What a pass came to, by name. Its gradients are those of a fixed, irregular weighting of the outputs."""

    values: dict[str, Tensor]
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module, out: Tensor, parameters: Sequence[Tensor]) -> "_Outcome":
        weights = torch.arange(out.numel(), device=out.device).cos().view(out.shape) / len(out) ** 0.5
        grads = torch.autograd.grad(out, parameters, weights, allow_unused=True)
        buffers = {
            f"the buffer {name}": one.double().clone() for name, one in model.named_buffers() if not is_lazy(one)
        }
        named = zip(trained_parameters(model), grads, strict=True)
        gradients = {f"the gradient of {name}": grad for name, grad in named if grad is not None}
        return cls({"the output": out.detach(), **buffers}, gradients)

    def check_against(self, expected: "_Outcome", tolerance: float) -> None:
        if missing := self.gradients.keys() ^ expected.gradients.keys():
            raise NotReplayableError(f"only one of the replayed and the ordinary step has {min(missing)}")
        floor = _FLOOR * sum(float(one.norm()) ** 2 for one in expected.gradients.values()) ** 0.5
        for ours, theirs, least in [(self.values, expected.values, 0), (self.gradients, expected.gradients, floor)]:
            for name, tensor in theirs.items():
                error = float((ours[name] - tensor).norm()) / max(float(tensor.norm()), least, 1e-12)
                if not error <= tolerance:
                    raise NotReplayableError(
                        f"{name} differs from the ordinary step's by {error:.2g} of its size. That is to be expected "
                        "of a model that draws random numbers other than for dropout. Otherwise, please report it"
                    )


@dataclass(frozen=True)
class _Recording:
    sampler: PaddedSampler
    recorded: RecordedPass
    host_values: list[object]

    def serves(self, sample: DeferredSample, host_values: list[object]) -> bool:
        return self.host_values == host_values and self.sampler.has_room_for(sample)

    def replay(self, sample: DeferredSample) -> Tensor:
        self.sampler.load(sample)
        return self.recorded(len(sample.seeds))


class Capture:
    """Gives deferred samples their outputs: by a replay where it can, and otherwise in the ordinary way.

    A replay whose batch outgrows the blocks sets `outgrown` to -1, on the device. The loop looks at that later.
    """

    def __init__(self, run: Run, feed: Feed, outgrown: Tensor) -> None:
        self._outgrown, self._recordings, self._replays = outgrown, 0, 0
        self._has_given_up = self._only_measures = False
        self._unchanged_steps, self.may_have_changed = 0, True
        self.follow(run, feed)

    def follow(self, run: Run, feed: Feed) -> None:
        """From now on, serve this program."""
        self._run, self._feed = run, feed
        self._schedule: FixedShapes | None = None
        self.forget()

    def forget(self) -> None:
        """Free the graphs' memory, and learn the batches' sizes anew."""
        self._recording: _Recording | None = None
        self._largest, self._most_left_out = list[Size](), 0

    @property
    def is_steady(self) -> bool:
        """Whether the model may be taken to be as it was recorded."""
        return self._recording is not None and self._unchanged_steps >= _WATCHED_STEPS and not self.may_have_changed

    def schedule(self) -> FixedShapes | None:
        """That which the feed should follow. None once the ordinary path has taken over."""
        if self._schedule is None and not self._has_given_up:
            self._feed.prepare()
            if reason := _obstacle(self._run, self._feed):
                self._give_up(reason, any_rank=False)
            else:
                self._schedule = with_fixed_shapes(self._run.schedule)
        return None if self._has_given_up else self._schedule

    def _give_up(self, reason: str, *, any_rank: bool = True) -> None:
        self._has_given_up, self._recording = True, None
        warn(f"`capture` is off, and steps are taken in the ordinary way, because {reason}.", any_rank=any_rank)

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """Steps in this block are ordinary ones. The next recording has room for all of them."""
        self._recording, self._only_measures = None, True
        try:
            yield
        finally:
            self._only_measures = False

    def forward(self, sample: DeferredSample, watch: Stopwatch) -> Tensor:
        # A batch norm treats a single row in a way of its own.
        if not (self._has_given_up or self._only_measures or len(sample.seeds) == 1):
            host_values = (
                self._recording.host_values if self._recording and self.is_steady else _host_values(self._run.program)
            )
            self._unchanged_steps, self.may_have_changed = self._unchanged_steps + 1, False
            if not (self._recording and self._recording.serves(sample, host_values)):
                self._record_or_give_up(sample, host_values)
            if self._recording is not None:
                self._replays += 1
                return self._recording.replay(sample)
        return self._run.forward(self._ordinary_inputs(sample), watch)

    def _ordinary_inputs(self, sample: DeferredSample) -> Inputs:
        assert self._schedule is not None
        inputs = self._feed.fetch(self._schedule.without_padding(sample))
        sizes = _sizes_of(inputs)
        self._largest = [Size(*map(max, *pair)) for pair in zip(sizes, self._largest or sizes, strict=True)]
        self._most_left_out = max(self._most_left_out, sample.num_left_out)
        return inputs

    def _record_or_give_up(self, sample: DeferredSample, host_values: list[object]) -> None:
        self._recording, self._unchanged_steps = None, 0
        self._recordings += 1
        try:
            if self._recordings > _FREE_RECORDINGS + self._replays // _REPLAYS_A_RECORDING:
                raise NotReplayableError("the model's settings or the batches' sizes change too often")
            if has_hooks(unwrapped(self._run.model)):
                raise NotReplayableError("a module of the model has hooks, which a replay would not call")
            self._recording = self._checked_recording(sample, host_values)
            return
        except NotReplayableError as error:
            reason = str(error)
        release_all(self._run.device)  # out here, where the traceback no longer holds the failed attempt
        self._give_up(reason)

    def _checked_recording(self, sample: DeferredSample, host_values: list[object]) -> _Recording:
        """It is recorded on an empty batch, so a value of the batch that it has frozen shows in the comparison."""
        run, inputs = self._run, self._ordinary_inputs(sample)
        usual = _sizes_of(inputs)
        with _leaving_no_trace(run.model, run.device):
            expected = _Outcome.of(run.model, *with_new_leaves(run.model, partial(run.forward, inputs, Stopwatch())))
        del inputs
        try:
            assert self._schedule is not None
            link = self._feed.placement.link
            sampler = PaddedSampler(self._schedule, link, usual, self._largest, self._most_left_out)
            with _leaving_no_trace(run.model, run.device):
                compute = partial(_padded_pass, run, self._feed, sampler, self._outgrown)
                recording = _Recording(sampler, RecordedPass(run.model, compute, run.device), host_values)
            with _leaving_no_trace(run.model, run.device):
                found = _Outcome.of(run.model, *with_new_leaves(run.model, partial(recording.replay, sample)))
        except NotReplayableError:
            raise
        except Exception as error:
            problem = "its graphs do not fit in memory" if is_out_of_memory(error) else "the step cannot be recorded"
            raise NotReplayableError(f"{problem} ({type(error).__name__}: {error})") from None
        found.check_against(expected, _TOLERANCES[run.precision.name])
        return recording


def _sizes_of(inputs: Inputs) -> list[Size]:
    return [block.of_type(NODES).size for block in inputs.blocks]


def _padded_pass(run: Run, feed: Feed, sampler: PaddedSampler, outgrown: Tensor) -> Tensor:
    inputs = feed.fetch(sampler.sample())
    outermost = inputs.blocks[0].of_type(NODES)  # it is made last, so it knows of all that did not fit
    outgrown.clamp_(max=outermost.real_targets if outermost.sources is None else outermost.real_sources)
    return run.forward(inputs, Stopwatch())
