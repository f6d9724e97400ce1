"""A model's weights, without those of lazy layers that `forward` has never called: they have no shape yet."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

Weights = dict[str, Tensor]


def weights_of(model: nn.Module) -> Weights:
    """Like `state_dict`, whose tensors these are."""
    weights = model.state_dict(keep_vars=True)
    for name, tensor in list(weights.items()):
        if is_lazy(tensor):
            del weights[name]
        elif isinstance(tensor, Tensor):
            weights[name] = tensor.detach()
    return weights


def lazy_weights(model: nn.Module) -> Weights:
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if is_lazy(tensor)}


def load_weights(model: nn.Module, weights: Weights) -> None:
    """A lazy layer that `weights` has nothing for stays as it is."""
    left_out = lazy_weights(model).keys() - weights.keys()
    model.load_state_dict(weights, strict=not left_out)


def first_mismatch(model: nn.Module, weights: Weights) -> str | None:
    """Why these saved weights do not fit the model. Loading them would find out only after it had changed some."""
    own, lazy = weights_of(model), lazy_weights(model)
    for name, saved in sorted(weights.items()):
        if name not in own and name not in lazy:
            return f"the run has weights for {name}, and this model has none of that name"
        if name in own and own[name].shape != saved.shape:
            return f"{name} has the shape {list(saved.shape)} in the run, and {list(own[name].shape)} in this model"
    return next(
        (f"this model has {name}, and the run has no weights for it" for name in own if name not in weights), None
    )
