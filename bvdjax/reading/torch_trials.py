"""Running one trial of a PyTorch model, while leaving the caller's modules as they were."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from bvdjax import checks
from bvdjax.reading.torch_layers import LogitsWatch
from bvdjax.types import Inputs

type State = dict[str, torch.Tensor]

# What DataParallel and torch.compile put before the names in a state dict.
WRAPPER_PREFIXES = ("module.", "_orig_mod.")


class Trial:
    """A module, and the tensors that stand in for its own while it runs.

    Args:
        model: The user's model.
        weights: A module, which is run itself, or a state dict for `model`.
        output: Chooses among several outputs, as in `decompose_model`.
        logits: Whether to leave out a final softmax, or the sigmoid of a single output.
    """

    def __init__(
        self, model: torch.nn.Module, weights: object, output: object, logits: bool
    ) -> None:
        if not isinstance(weights, torch.nn.Module | Mapping):
            raise ValueError(
                f"parameters holds a {type(weights).__name__}. For a PyTorch model, pass a list "
                "with a module or a state dict for each trial, or None for the model alone."
            )
        self._module = unwrapped(weights if isinstance(weights, torch.nn.Module) else model)
        if isinstance(self._module, torch.jit.ScriptModule):
            raise ValueError(
                "A TorchScript module hides its layers. Pass the module that it was made from."
            )
        self._output, self._logits = output, logits
        self._own = _tensors(self._module)
        self._state = _fitted(self._module, weights) if isinstance(weights, Mapping) else {}
        first = next(iter(self._own.values()), torch.zeros(()))
        if first.is_meta and self._state:
            first = next(iter(self._state.values()))
        self.device = first.device
        floats = (tensor for tensor in self._own.values() if tensor.is_floating_point())
        self._dtype = next(floats, torch.zeros(())).dtype
        self._placed: State | None = None
        self._running: State = {}

    @property
    def bytes_to_move(self) -> int:
        """The size of the weights that are not on the model's device."""
        return sum(a.nbytes for a in self._state.values() if a.device != self.device)

    @contextlib.contextmanager
    def loaded(self, keep: bool) -> Iterator[None]:
        """A context in which the trial can be called. With `keep`, its weights stay placed."""
        try:
            with _evaluating(self._module), torch.inference_mode(False), torch.no_grad():
                self._placed = self._placed or self._on_device()
                self._running = dict(self._placed)  # in which a pass may replace buffers
                yield
        finally:
            self._running = {}
            if not keep:
                self._placed = None

    def __call__(self, x: Inputs) -> torch.Tensor:
        """The chosen output on a batch."""
        x = map_tensors(self._as_input, x)
        args: tuple[Inputs, ...]
        if isinstance(x, dict):
            args, kwargs = (), x
        else:
            args, kwargs = (x if isinstance(x, tuple) else (x,)), {}
        watch = LogitsWatch()
        with watch if self._logits else contextlib.nullcontext():
            outputs = torch.func.functional_call(self._module, self._running, args, kwargs)
        return watch.logits_of(_chosen(outputs, self._output))

    def _as_input(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype, copy=True)  # a model may work in place on its input

    def _on_device(self) -> State:
        placed = {}
        for name, tensor in self._state.items():
            own = self._own[name]
            placed[name] = tensor.detach().to(self.device if own.is_meta else own.device, own.dtype)
        # Autograd cannot go through a tensor that was made in inference mode.
        inferred = [name for name, a in (self._own | placed).items() if a.is_inference()]
        for name in {*_mutable(self._module), *inferred}:
            placed[name] = placed.get(name, self._own[name]).detach().clone()
        return placed


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """A context for evaluation mode, after which every attribute is as it was.

    A pass may set some: pruning and weight normalisation set the weights, and a rotary embedding
    notes the length that its buffers were last made for.
    """
    originals = {part: vars(part) for part in module.modules()}
    try:
        for part, attributes in originals.items():
            part.__dict__ = {
                name: value.copy() if type(value) in (dict, OrderedDict, list, set) else value
                for name, value in attributes.items()
            }
            part.training = False  # directly, as an overridden eval() may change weights
        yield
    finally:
        for part, attributes in originals.items():
            part.__dict__ = attributes


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `DataParallel`, `DistributedDataParallel` or `torch.compile`."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


def as_tensors(x: Inputs) -> Inputs:
    """The arrays in `x` as tensors. Inside a tuple or a dict, other values pass as they are."""

    def part(value: object) -> object:
        if isinstance(value, Mapping | tuple):
            return as_tensors(value)
        is_array = getattr(value, "shape", ()) or (
            isinstance(value, list) and not any(isinstance(item, str) for item in value)
        )
        return as_tensors(value) if is_array else value

    if isinstance(x, Mapping):
        return {name: part(value) for name, value in x.items()}
    if isinstance(x, tuple):
        return tuple(map(part, x))
    if isinstance(x, torch.Tensor):
        return x.detach()
    array = checks.as_numpy("x", x)
    checks.finite("x", array)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def map_tensors(function: Callable[[torch.Tensor], object], x: Inputs) -> Inputs:
    """`x` with `function` applied to each tensor that has rows."""
    if isinstance(x, dict):
        return {name: map_tensors(function, value) for name, value in x.items()}
    if isinstance(x, tuple):
        return tuple(map_tensors(function, value) for value in x)
    return function(x) if isinstance(x, torch.Tensor) and x.ndim else x


def _tensors(module: torch.nn.Module, remove_duplicate: bool = True) -> State:
    parameters = module.named_parameters(remove_duplicate=remove_duplicate)
    buffers = module.named_buffers(remove_duplicate=remove_duplicate)
    return dict(itertools.chain(parameters, buffers))


def _mutable(module: torch.nn.Module) -> list[str]:
    """The names of the tensors that a forward pass may change, even in evaluation mode."""
    renormalised = {id(m.weight) for m in module.modules() if getattr(m, "max_norm", None)}
    weights = [name for name, tensor in module.named_parameters() if id(tensor) in renormalised]
    return [*dict(module.named_buffers()), *weights]


def _fitted(module: torch.nn.Module, state: Mapping[str, object]) -> State:
    """A checked state dict, in which a tensor that is tied to others has only its first name."""
    own, expected = _tensors(module, remove_duplicate=False), module.state_dict()
    first_name = {id(tensor): name for name, tensor in _tensors(module).items()}
    fitted = {}
    for given, value in state.items():
        name = given
        while name not in expected and name.startswith(WRAPPER_PREFIXES):
            name = name.partition(".")[2]
        if name not in own:
            if name in expected:  # extra state, which is no tensor of the model's
                continue
            raise ValueError(
                f"A state dict has the key {given!r}, which the model lacks. Pass what "
                "model.state_dict() returned, not a checkpoint that contains it."
            )
        tensor = torch.as_tensor(value)
        if tensor.shape != own[name].shape:
            raise ValueError(
                f"A state dict has {given!r} of shape {tuple(tensor.shape)}, but the model's is "
                f"{tuple(own[name].shape)}. Pass the model that these weights were trained in."
            )
        fitted[first_name[id(own[name])]] = tensor
    for name in expected.keys() & (first_name.values() - fitted.keys()):
        if not _is_frozen(module, name):
            raise ValueError(
                f"A state dict lacks {name!r}. Pass whole state dicts, buffers included. Only "
                "layers frozen with requires_grad_(False) may be left out."
            )
    return fitted


def _is_frozen(module: torch.nn.Module, name: str) -> bool:
    """Whether this is a frozen parameter, or a buffer of a layer in which nothing is trained."""
    path, _, attribute = name.rpartition(".")
    parameters = dict(module.get_submodule(path).named_parameters(recurse=False))
    if attribute in parameters:
        return not parameters[attribute].requires_grad
    return not any(parameter.requires_grad for parameter in parameters.values())


def _chosen(outputs: object, choice: object) -> torch.Tensor:
    """The tensor that `choice` picks out of a model's outputs, or else the usual one."""
    if callable(choice):
        return _chosen(choice(outputs), None)
    if isinstance(outputs, torch.Tensor) and choice is None:
        return outputs
    named: dict[object, object] = {}
    if isinstance(outputs, Mapping):
        named = dict(outputs) | dict(enumerate(outputs.values()))
    elif isinstance(outputs, Sequence):
        named = dict(zip(getattr(outputs, "_fields", ()), outputs)) | dict(enumerate(outputs))
    elif not isinstance(outputs, torch.Tensor):
        named = getattr(outputs, "__dict__", {})
    if choice is None and "logits" in named:
        choice = "logits"
    elif choice is None and (isinstance(outputs, Sequence) or 1 not in named):
        # A tuple from transformers starts with the loss, which has no axes.
        choice = next((key for key, value in named.items() if getattr(value, "ndim", 0)), None)
    if not isinstance(tensor := named.get(choice), torch.Tensor):
        keys = list(outputs) if isinstance(outputs, Mapping) else list(named)
        raise ValueError(
            f"The model returns a {type(outputs).__name__}, with the keys {keys}. Pass output= "
            "with the key or index of the tensor that the loss applies to."
        )
    return tensor
