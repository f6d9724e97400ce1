"""A link task's decoder in a saved run. Its weights lie beside the model's, under a prefix."""

from dataclasses import dataclass

from torch import nn

from scalegnn.errors import OptionError
from scalegnn.training.weights import Weights, first_mismatch, load_weights, weights_of

_PREFIX = "link_decoder."


def with_decoder(weights: Weights, decoder: nn.Module | None) -> Weights:
    return weights | {_PREFIX + name: one for name, one in (weights_of(decoder) if decoder else {}).items()}


@dataclass(frozen=True)
class SavedDecoder:
    weights: Weights
    own_class: str | None  # if it was a module of the user's own

    @classmethod
    def taken_from(cls, weights: Weights, own_class: str | None) -> "SavedDecoder":
        """Its weights are removed from `weights`."""
        names = [name for name in weights if name.startswith(_PREFIX)]
        return cls({name.removeprefix(_PREFIX): weights.pop(name) for name in names}, own_class)

    def check_given(self, decoder: object, place: str) -> None:
        if self.own_class is not None and not isinstance(decoder, nn.Module):
            raise OptionError(
                f"{place} was trained with a {self.own_class} as its decoder, and a run holds no code. Pass the module "
                "again: sg.load_run(run, decoder=...)."
            )
        if self.own_class is None and decoder is not None:
            raise OptionError(f"{place} was not trained with a decoder of your own. Leave out `decoder`.")

    def give_to(self, decoder: nn.Module, place: str) -> None:
        if mismatch := first_mismatch(decoder, self.weights):
            raise OptionError(
                f"The decoder is not the one that was trained in {place}: {mismatch}. Check its layers, and that the "
                "graph's links have the direction and any ratings that the run's had."
            )
        load_weights(decoder, self.weights)
