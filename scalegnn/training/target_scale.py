"""Whether a run scales its regression targets, and by what."""

import numpy as np
import torch

from scalegnn.distributed.world import World
from scalegnn.engine.run import Run
from scalegnn.errors import OptionError
from scalegnn.hardware.placement import passing_placement
from scalegnn.inference.predictor import Predictor
from scalegnn.progress import warn
from scalegnn.tasks.scaling import TargetScale
from scalegnn.training.serialization import State

_NOT_NEGATIVE = ("relu", "softplus", "exp", "abs")
_NODES_TO_TRY = 256


def choose_target_scale(run: Run, world: World, saved: State | None, *, has_custom_loss: bool) -> TargetScale | None:
    """A checkpoint keeps what it began with. Otherwise only the training nodes' targets count."""
    labels, asked, activation = run.given.labels, run.options.scale_targets, run.program.returns.activation
    if labels is None:  # a link task's decoder scales any ratings
        return None
    if asked and (labels.task != "regression" or run.program.outputs != labels.width):
        raise OptionError("`scale_targets` goes with regression, and a model with one output a target. Leave it out.")
    if saved:
        return TargetScale.from_stored(saved.get("target_scale"), labels.width)
    if asked is False or labels.task != "regression" or run.program.outputs != labels.width:
        return None
    standard = TargetScale.standardising(labels, np.sort(run.given.splits[0]["train"]))
    scale = standard.without_shift() if activation in _NOT_NEGATIVE else standard
    if asked:
        return scale
    has_own_range = activation not in (None, *_NOT_NEGATIVE)  # as with a sigmoid, for targets between 0 and 1
    if standard.is_slight or has_own_range or world.first(_is_in_user_units(run, scale)):
        return None
    if has_custom_loss:  # it may take the outputs for something else than the targets, such as their logarithms
        warn(
            "The targets are far from mean 0 and variance 1, so the model may learn slowly. With a custom `loss` they "
            "are scaled only if you set scale_targets=True. The loss then still gets them in your own units."
        )
        return None
    return scale


def _is_in_user_units(run: Run, scale: TargetScale) -> bool:
    """Whether the model's outputs are of the targets' size already, and nearer to them than they would be if scaled.

    So it is if its weights were trained on unscaled targets, or if its `forward` does the scaling.
    """
    assert run.graph.labels is not None
    nodes = run.task.items("train").nodes[:_NODES_TO_TRY]
    placement = passing_placement(run.program.edges.graph.topology, run.device)
    predictor = Predictor(run.graph, run.program, run.options, placement)
    with torch.no_grad():
        out = torch.from_numpy(predictor.unsmoothed(nodes, predictor.fallback.fanout, show=False))
    out, targets = run.program.returns.prediction(out), torch.from_numpy(run.graph.labels.read(nodes))

    def size(values: torch.Tensor) -> float:
        return float(values.double().square().nanmean().sqrt())

    return 4 * size(out) > size(targets) and size(out - targets) < size(scale.to_user_units(out) - targets)
