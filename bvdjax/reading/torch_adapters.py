"""Recognising low-rank adapters (LoRA), each of which is part of the linear layer beside it."""

from typing import NamedTuple

import torch

from bvdjax.reading.torch_layers import LinearCall, Place


class Adapter(NamedTuple):
    """Two linear layers in a row, with the inputs and the number of outputs of another one."""

    down: Place
    up: Place


class _Call(NamedTuple):
    place: Place
    inputs: tuple[torch.Size, float]  # their shape and their sum, which stand for them
    result: torch.Size


class AdapterFinder:
    """Hears of the linear layers of one forward pass. Of their tensors it keeps only the latest."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._downs: list[int] = []  # the calls whose results go straight into the next one
        self._latest: torch.Tensor | None = None

    def note(self, place: Place, layer: LinearCall, result: torch.Tensor) -> None:
        """The model has called this layer, and is given this result."""
        follows_directly = layer.inputs is self._latest
        if follows_directly and layer.inputs._version == 0:  # with no activation done in place
            self._downs.append(len(self._calls) - 1)
        total = layer.inputs.detach().float().contiguous().sum().item()
        self._calls.append(_Call(place, (layer.inputs.shape, total), result.shape))
        self._latest = result

    def adapters(self) -> dict[Place, list[Adapter]]:
        """The adapters of each layer that has any. They are called just after or before it."""
        paired = {*self._downs, *(index + 1 for index in self._downs)}
        alone = [index for index in range(len(self._calls)) if index not in paired]
        adapters: dict[Place, list[Adapter]] = {}
        for index in self._downs:
            down, up = self._calls[index : index + 2]
            before, after = [i for i in alone if i < index], [i for i in alone if i > index]
            neighbours = before[-1:] + after[:1]
            for base in (self._calls[i] for i in neighbours):
                if (base.inputs, base.result) == (down.inputs, up.result):
                    adapters.setdefault(base.place, []).append(Adapter(down.place, up.place))
                    break
        return adapters
