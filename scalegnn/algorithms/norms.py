"""Norms that look across nodes. Given the whole graph's column moments, each works on a chunk of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.row_steps import RowStep, has_hooks


@dataclass(frozen=True)
class Moments:
    rows: int | Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Moments":
        variance, mean = torch.var_mean(x if x.is_mps else x.double(), dim=0, unbiased=False)
        return cls(len(x), mean, variance)

    @classmethod
    def of_first(cls, x: Tensor, rows: Tensor) -> "Moments":
        """Of so many rows, without the host learning their number."""
        is_padding, count = torch.arange(len(x), device=x.device)[:, None] >= rows, rows.clamp(min=1)
        mean = x.masked_fill(is_padding, 0).sum(0) / count
        return cls(count, mean, (x - mean).masked_fill(is_padding, 0).square().sum(0) / count)

    def __add__(self, other: "Moments") -> "Moments":
        rows, shift = self.rows + other.rows, other.mean - self.mean
        ours, theirs = self.rows / rows, other.rows / rows
        variance = ours * self.variance + theirs * other.variance + ours * theirs * shift**2
        return Moments(rows, self.mean + theirs * shift, variance)


class ColumnMeans(nn.Module):
    """Gives every row the mean of all rows."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(0).expand_as(x)


def _affine(norm: nn.Module, centre: Tensor, spread: Tensor) -> RowStep:
    centre, spread = centre.float(), spread.float()
    if (weight := getattr(norm, "weight", None)) is None:
        return lambda x: (x - centre) / spread
    return lambda x: (x - centre) / spread * weight + norm.bias


def _by_column(norm: pyg.InstanceNorm, moments: Moments) -> RowStep:
    return _affine(norm, moments.mean, (moments.variance + norm.eps).sqrt())


def _layer(norm: pyg.LayerNorm, moments: Moments) -> RowStep:
    variance = moments.variance.mean() + moments.mean.var(unbiased=False)
    return _affine(norm, moments.mean.mean(), variance.sqrt() + norm.eps)


def _graph(norm: pyg.GraphNorm, moments: Moments) -> RowStep:
    centre = moments.mean * norm.mean_scale
    return _affine(norm, centre, (moments.variance + (moments.mean - centre) ** 2 + norm.eps).sqrt())


def _pair(norm: pyg.PairNorm, moments: Moments) -> RowStep:
    if not norm.scale_individually:
        return _affine(norm, moments.mean, (norm.eps + moments.variance.sum()).sqrt() / norm.scale)
    mean = moments.mean.float()
    return lambda x: norm.scale * (x - mean) / (norm.eps + (x - mean).norm(dim=-1, keepdim=True))


_WITH_MOMENTS: dict[type, Callable[..., RowStep]] = {
    nn.BatchNorm1d: _by_column,
    pyg.BatchNorm: lambda norm, moments: _by_column(norm.module, moments),
    pyg.InstanceNorm: _by_column,
    pyg.LayerNorm: _layer,
    pyg.GraphNorm: _graph,
    pyg.PairNorm: _pair,
    ColumnMeans: lambda norm, moments: lambda x: moments.mean.float().expand_as(x),
    pyg.MeanSubtractionNorm: lambda norm, moments: _affine(norm, moments.mean, torch.ones(())),
    pyg.GraphSizeNorm: lambda norm, moments: _affine(norm, torch.zeros(()), torch.as_tensor(moments.rows**0.5)),
}


def needs_moments(step: RowStep) -> bool:
    """Whether `step` is one of the norms here, and looks across nodes even in evaluation."""
    if not isinstance(step, nn.Module) or type(step) not in _WITH_MOMENTS or has_hooks(step):
        return False
    inner = getattr(step, "module", step)
    return not getattr(inner, "track_running_stats", False) and getattr(inner, "mode", "graph") == "graph"


def over_real_rows(step: RowStep, rows: Tensor) -> RowStep:
    """`step` for a matrix of which only so many rows are real. If it is a norm, it leaves out the padding."""
    if not isinstance(step, nn.Module) or type(step) not in _WITH_MOMENTS:
        return step
    learns_statistics = step.training and getattr(getattr(step, "module", step), "track_running_stats", False)
    return partial(_norm_of_first, step, rows) if learns_statistics or needs_moments(step) else step


def _norm_of_first(norm: nn.Module, rows: Tensor, x: Tensor) -> Tensor:
    moments, inner = Moments.of_first(x.float(), rows), getattr(norm, "module", norm)
    if getattr(inner, "track_running_stats", False):
        _update_statistics(inner, moments)
    return with_moments(norm, moments)(x)


@torch.no_grad()
def _update_statistics(norm: Any, moments: Moments) -> None:
    """As a batch norm does in training. PyG's InstanceNorm does the same, but counts no batches."""
    if not isinstance(norm, pyg.InstanceNorm):
        norm.num_batches_tracked += 1
    share = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(moments.mean, share)
    norm.running_var.lerp_(moments.variance * moments.rows / (moments.rows - 1), share)


def with_moments(norm: RowStep, moments: Moments) -> RowStep:
    return _WITH_MOMENTS[type(norm)](norm, moments)
