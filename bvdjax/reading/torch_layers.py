"""Watching a PyTorch forward pass for its linear layers, without touching the model.

A linear layer is any call that multiplies activations by a matrix or convolves them, so a head
that is tied to an embedding counts as much as an `nn.Linear`.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
PRODUCTS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__)
RECURRENCES = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
SOFTMAXES = (functional.softmax, torch.softmax, torch.Tensor.softmax)
SIGMOIDS = (functional.sigmoid, torch.sigmoid, torch.Tensor.sigmoid)

type Function = Callable[..., torch.Tensor]


class LinearCall(NamedTuple):
    """One call of a linear layer."""

    function: Function
    inputs: torch.Tensor
    weight: torch.Tensor  # [output, unit, *window]
    bias: torch.Tensor | None
    apply: Function  # the same call, on other inputs

    @property
    def is_convolution(self) -> bool:
        """Whether its units are channels on axis 1, and not features on the last axis."""
        return self.function in CONVOLUTIONS

    def units_last(self, values: torch.Tensor) -> torch.Tensor:
        """A view of the layer's inputs or results with the units on the last axis."""
        return values.movedim(1, -1) if self.is_convolution else values

    def from_units_last(self, values: torch.Tensor) -> torch.Tensor:
        """The inverse of `units_last`."""
        return values.movedim(-1, 1) if self.is_convolution else values


class Place(NamedTuple):
    """Finds a layer again in another pass, even if the calls before it depend on the input."""

    function: Function
    weight_shape: tuple[int, ...]
    occurrence: int  # among the calls of that function with a weight of that shape


type Visit = Callable[[Place, LinearCall], torch.Tensor]


class Watch(TorchFunctionMode):
    """A context in which `visit(place, layer)` computes the result of each linear layer.

    Attributes:
        largest: The bytes of the largest tensor that any call computed.
    """

    def __init__(self, visit: Visit | None = None) -> None:
        super().__init__()
        self._visit, self.largest = visit, 1
        self._calls: collections.Counter[tuple[Function, torch.Size]] = collections.Counter()

    def __torch_function__(
        self,
        function: Function,
        types: Collection[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if self._visit and (layer := _as_layer(function, args, kwargs or {})):
            kind = (function, layer.weight.shape)
            result = self._visit(Place(*kind, self._calls[kind]), layer)
            self._calls[kind] += 1
        elif function in RECURRENCES and torch.is_grad_enabled():
            with _without_cudnn():  # which refuses an RNN's backward pass in evaluation mode
                result = function(*args, **(kwargs or {}))
        else:
            result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result._base is None:  # a view takes no memory
            self.largest = max(self.largest, result.numel() * result.element_size())
        return result


class LogitsWatch(TorchFunctionMode):
    """A context that remembers the last softmax over classes, or sigmoid of a single value."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None

    def __torch_function__(
        self,
        function: Function,
        types: Collection[type],
        args: Sequence = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in SOFTMAXES and args:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            if axis in (-1, result.ndim - 1) or (axis is None and result.ndim == 2):
                self._last = args[0], result
        elif function in SIGMOIDS and args and (result.ndim < 2 or result.shape[-1] == 1):
            self._last = args[0], result
        return result

    def logits_of(self, z: torch.Tensor) -> torch.Tensor:
        """The logits behind `z` if it holds those probabilities unchanged, or else `z` itself."""
        if self._last is None:
            return z
        logits, probabilities = self._last
        is_view = z._base is probabilities and z.numel() == logits.numel() and z.is_contiguous()
        is_unchanged = (z is probabilities or is_view) and probabilities._version == 0
        return logits.reshape(z.shape) if is_unchanged else z


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, this leaves cuDNN's other settings as they are."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _as_layer(function: Function, args: Sequence, kwargs: Mapping) -> LinearCall | None:
    """The call as a layer, if it is one."""
    if function is functional.linear or function in CONVOLUTIONS:
        named = dict(zip(("input", "weight", "bias"), args)) | dict(kwargs)
        position, inputs, weight, bias = 0, named["input"], named["weight"], named.get("bias")
    elif function in PRODUCTS and len(args) == 2 and args[1].ndim == 2:
        position, inputs, weight, bias = 0, args[0], args[1].T, None
    elif function is torch.addmm and len(args) == 3 and args[0].ndim == 1 and not kwargs:
        position, inputs, weight, bias = 1, args[1], args[2].T, args[0]
    elif function is torch.einsum and len(args) == 3 and args[2].ndim == 2:
        left, _, right = args[0].replace(" ", "").partition("->")[0].partition(",")
        matrix = args[2] if left[-1:] == right[-1:] else args[2].T
        position, inputs, weight, bias = 1, args[1], matrix, None
    else:
        return None

    def apply(inputs: torch.Tensor) -> torch.Tensor:
        if "input" in kwargs:
            return function(**{**kwargs, "input": inputs})
        return function(*args[:position], inputs, *args[position + 1 :], **kwargs)

    return LinearCall(function, inputs, weight if weight.ndim > 1 else weight[None], bias, apply)
