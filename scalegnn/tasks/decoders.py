"""Decoders, which make a pair's score from the encoder's outputs for its two nodes."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scalegnn.errors import OptionError
from scalegnn.hardware.devices import is_out_of_memory
from scalegnn.sparse.dense import dense
from scalegnn.sparse.row_products import row_products


class Decoder(nn.Module):
    """`forward` maps two matrices [pairs, width] to [pairs] scores."""

    is_product = False  # so that scoring all pairs takes no row for each

    def of_rows(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """The scores of pairs that are given as rows of x."""
        return self(x.index_select(0, sources), x.index_select(0, targets))

    def all_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        """[sources, targets]"""
        scores = self(sources.repeat_interleave(len(targets), dim=0), targets.repeat(len(sources), 1))
        return scores.view(len(sources), len(targets))


class Dot(Decoder):
    is_product = True

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        return (sources * targets).sum(1)

    def all_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        return dense(sources, targets)


class Cosine(Decoder):
    """A cosine lies between -1 and 1. Dividing it by a temperature gives it the range of a logit."""

    is_product = True

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        return (F.normalize(sources) * F.normalize(targets)).sum(1) / self.temperature

    def all_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        return dense(F.normalize(sources) / self.temperature, F.normalize(targets))


class Mlp(Decoder):
    """An MLP on the product of the two rows, as in OGB's baselines. If their order matters, it gets the rows too."""

    def __init__(self, width: int, layers: int, dropout: float, *, is_symmetric: bool) -> None:
        super().__init__()
        self.dropout, self.is_symmetric = dropout, is_symmetric
        inputs = [width if is_symmetric else 3 * width, *[width] * (layers - 1)]
        self.lins = nn.ModuleList(map(nn.Linear, inputs, [*inputs[1:], 1]))

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        products = sources * targets
        return self._layers(products if self.is_symmetric else torch.cat([products, sources, targets], dim=1))

    def of_rows(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        if self.is_symmetric:
            return self._layers(row_products(x, sources, targets))
        return super().of_rows(x, sources, targets)

    def _layers(self, x: Tensor) -> Tensor:
        *hidden, last = cast(list[nn.Linear], self.lins)
        for linear in hidden:
            x = dense(x, linear.weight, linear.bias, relu=True, dropout=self.dropout if self.training else 0)
        return dense(x, last.weight, last.bias)[:, 0]


class Own(Decoder):
    """The user's module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        try:
            scores = self.module(sources, targets)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise OptionError(
                f"The decoder is called with the sources' rows and the targets' rows, each {list(sources.shape)}, and "
                f"that failed: {error}"
            ) from error
        if not isinstance(scores, Tensor) or scores.shape not in ((len(sources),), (len(sources), 1)):
            found = list(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise OptionError(f"The decoder must return one score for each of {len(sources)} pairs, and gave {found}.")
        return scores.reshape(-1).float()


class Rated(Decoder):
    """The inner decoder learns ratings of mean 0 and variance 1. This gives them in the user's units."""

    shift: Tensor
    scale: Tensor

    def __init__(self, inner: Decoder, shift: float, scale: float) -> None:
        super().__init__()
        self.inner, self.is_product = inner, inner.is_product
        self.register_buffer("shift", torch.tensor(shift))
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        return self.inner(sources, targets) * self.scale + self.shift

    def all_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        return self.inner.all_pairs(sources, targets) * self.scale + self.shift
