"""Recognising low-rank adapters (LoRA), each of which is part of the linear layer beside it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from bvdjax.reading.torch_layers import Layer, Place


class Call(NamedTuple):
    """A linear layer in one forward pass."""

    place: Place
    layer: Layer
    result: torch.Tensor


class Adapter(NamedTuple):
    """Two linear layers in a row, with the inputs and the number of outputs of another one."""

    down: Place
    up: Place


def adapters_among(calls: Sequence[Call]) -> dict[Place, list[Adapter]]:
    """The adapters of each layer that has any. They are called just after it, or just before."""
    pairs = {
        index: (down, up)
        for index, (down, up) in enumerate(itertools.pairwise(calls))
        if up.layer.inputs is down.result and down.result._version == 0  # no activation in place
    }
    others = [index for index in range(len(calls)) if not {index, index - 1} & pairs.keys()]
    adapters: dict[Place, list[Adapter]] = {}
    for index, (down, up) in pairs.items():
        neighbours = [i for i in others if i < index][-1:] + [i for i in others if i > index][:1]
        for base in (calls[i] for i in neighbours):
            inputs = base.layer.inputs.to(down.layer.inputs)
            if base.result.shape == up.result.shape and inputs.equal(down.layer.inputs):
                adapters.setdefault(base.place, []).append(Adapter(down.place, up.place))
                break
    return adapters
