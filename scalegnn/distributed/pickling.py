"""Sending a user's objects to another process, even if their classes are defined in a script or a notebook."""

import sys

import cloudpickle

_GENERATED = {"_propagate": "collect", "_edge_updater": "edge_collect"}


def dumps(value: object) -> bytes:
    """PyG gives each MessagePassing class methods from modules that it generates, which no other process can import."""
    for name, module in list(sys.modules.items()):
        if any(name.endswith(ending) and function in vars(module) for ending, function in _GENERATED.items()):
            cloudpickle.register_pickle_by_value(module)
    return bytes(cloudpickle.dumps(value))
