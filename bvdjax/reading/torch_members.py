"""The members of one PyTorch trial: the units of its last linear layer, or of an earlier one.

What follows a layer is measured with autograd, and not recognised by name. After the last layer
it may be a fixed scale, a bias, a pool over positions, or a shift that a softmax ignores.
"""

import contextlib
import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from bvdjax.estimators.losses import Loss
from bvdjax.reading.batches import count_rows
from bvdjax.reading.torch_adapters import Adapter, AdapterFinder
from bvdjax.reading.torch_layers import CONVOLUTIONS, LinearCall, Place, Visit, Watch
from bvdjax.reading.torch_trials import Trial
from bvdjax.types import Inputs

MOST_CHECKED_VALUES = 2**22  # of a batch's outputs
MISFIT = (
    "The last linear layer does not reproduce the model's output, so something follows it that is "
    "no fixed scale, bias or mean pool: an activation, a max pool or a second branch. Make the "
    "model return that layer's raw output, or choose another of its outputs with output=. A final "
    "softmax or single sigmoid needs loss='cross_entropy'. Merge any adapter other than LoRA."
)


class _StopForwardError(Exception):
    """Ends a forward pass whose outputs are not needed."""


class AdaptedLayer(NamedTuple):
    """Where a linear layer is, and any low-rank adapters that add to its result."""

    place: Place
    adapters: list[Adapter]


def find_layer(trial: Trial, x: Inputs, depth: int) -> AdaptedLayer:
    """The linear layer at `depth` from the end, among those that the output depends on."""
    tags: dict[Place, torch.Tensor] = {}
    finder = AdapterFinder()

    def tagged(place: Place, layer: LinearCall) -> torch.Tensor:
        # Only layers that lead straight to the output can be the last, so cut the graph at each.
        with torch.set_grad_enabled(depth > 1):
            result = layer.apply(layer.inputs)
        torch.set_grad_enabled(True)
        tags[place] = result.new_zeros((), requires_grad=True)
        result = result + tags[place]
        finder.note(place, layer, result)
        return result

    with torch.no_grad():
        with Watch(tagged):
            z = trial(x)
        places = []
        if tags and z.requires_grad:
            pulls = torch.autograd.grad(z, [*tags.values()], torch.ones_like(z), allow_unused=True)
            places = [place for place, pull in zip(tags, pulls) if pull is not None]
    if not places:
        raise ValueError(
            "The model's output does not come from a linear layer. Make the model return the raw "
            "output of its last one, or choose another of its outputs with output=."
        )
    adapters = finder.adapters()
    layers = [
        AdaptedLayer(place, [one for one in adapters.get(place, ()) if one.up in places])
        for place in places
    ]
    in_adapters = {part for layer in layers for adapter in layer.adapters for part in adapter}
    layers = [layer for layer in layers if layer.place not in in_adapters]
    if depth > len(layers):
        raise ValueError(f"depth is {depth}, but the model has {len(layers)} linear layers.")
    return layers[-depth]


def _run(
    trial: Trial, x: Inputs, places: Collection[Place], replace: Visit
) -> tuple[torch.Tensor, dict[Place, LinearCall]]:
    """The outputs when `replace` computes some layers, empty if it stops; and those layers."""
    layers, z = {}, torch.empty(0)

    def visit(place: Place, layer: LinearCall) -> torch.Tensor:
        if place not in places:
            return layer.apply(layer.inputs)
        layers[place] = layer
        return replace(place, layer)

    with torch.no_grad(), contextlib.suppress(_StopForwardError), Watch(visit):
        z = trial(x)
    if len(layers) < len(places):
        raise ValueError("The model ends in different layers on different inputs. Make it use one.")
    return z, layers


def _stop(place: Place, layer: LinearCall) -> torch.Tensor:
    raise _StopForwardError


def by_row(z: torch.Tensor, rows: int, head: Place) -> torch.Tensor:
    """A model's outputs as `[row, *tokens, output]`, given its last layer."""
    outputs, convolves = head.weight_shape[0], head.function in CONVOLUTIONS
    if z.numel() % (rows * outputs) or (z.ndim > 2 and len(z) != rows):
        raise ValueError(
            f"On {rows} rows the model returns shape {tuple(z.shape)}, and its last linear layer "
            f"has {outputs} outputs. Return that layer's output, with the rows first."
        )
    if z.numel() == rows * outputs and (z.ndim != 3 or convolves):
        return z.reshape(rows, outputs)
    if z.ndim > 2 and z.shape[1] == outputs and (convolves or z.shape[-1] != outputs):
        return z.movedim(1, -1)  # classes on axis 1, as PyTorch's losses take them
    if z.ndim <= 2:  # the tokens share an axis with the rows or with the outputs
        return z.reshape(rows, -1, outputs)
    return z[..., None] if outputs == 1 and z.shape[-1] != 1 else z


def _contrast(z: torch.Tensor) -> torch.Tensor:
    """Signs for the outputs that sum to 0, so that a pull along them passes through log_softmax."""
    signs = z.new_ones(z.shape[-1])
    signs[1::2] = -1
    if len(signs) % 2 and len(signs) > 1:
        signs[0] = signs[-1] = 0.5
    return signs


class Head(NamedTuple):
    """One trial's last layer, with all that follows it folded in."""

    place: Place
    kernel: torch.Tensor  # [member, output]
    bias: torch.Tensor  # [output]
    scale: torch.Tensor  # [output], which the layer's results are multiplied by
    token_axes: int  # of the outputs
    pools: bool  # whether the layer's positions are pooled into one for each row


def measure_head(trial: Trial, row: Inputs, last: AdaptedLayer) -> Head:
    """Measure what follows the last layer, by setting its result on one row to zero."""
    downs = [adapter.down for adapter in last.adapters]
    ups = [adapter.up for adapter in last.adapters]
    results, positions = {}, {}

    def zeroed(place: Place, layer: LinearCall) -> torch.Tensor:
        if layer.weight[0].numel() != layer.units_last(layer.inputs).shape[-1]:
            raise ValueError(
                "The model ends in a convolution that is wider than 1 x 1 or has groups, so it has "
                "no last linear layer. End it in a 1 x 1 convolution or an nn.Linear."
            )
        result = layer.apply(layer.inputs)
        shape = layer.units_last(result).shape
        torch.set_grad_enabled(True)
        results[place] = result.new_zeros(len(layer.weight), requires_grad=True)
        positions[place] = math.prod(shape[:-1])
        return layer.from_units_last(results[place].expand(shape)).contiguous() + 0

    z, layers = _run(trial, row, [last.place, *downs, *ups], zeroed)
    with torch.enable_grad():
        z = by_row(z, 1, last.place)
        token_axes, z = z.ndim - 2, z.flatten(0, -2)
        signs = _contrast(z)
        pulls = torch.autograd.grad(z[0], [results[end] for end in (last.place, *ups)], signs)
    layer, scale = layers[last.place], pulls[0] / signs
    kernel, bias = _scaled_weights(layer, scale)
    for down, up, pull in zip(downs, ups, pulls[1:]):
        down_kernel, down_bias = _scaled_weights(layers[down], pull.new_ones(()))
        up_kernel, up_bias = _scaled_weights(layers[up], pull / signs)
        kernel, bias = kernel + down_kernel @ up_kernel, bias + down_bias @ up_kernel + up_bias
    bias = bias + z[0].detach().to(bias)
    pools = not token_axes and (positions[last.place] > 1 or layer.inputs.ndim > 2)
    return Head(last.place, kernel.cpu(), bias.cpu(), scale, token_axes, pools)


def _scaled_weights(layer: LinearCall, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel `[unit, output]` and the bias that give a layer's results times `scale`."""
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)
    kernel = layer.weight.detach().flatten(1).to(dtype).T
    bias = kernel.new_zeros(kernel.shape[1]) if layer.bias is None else layer.bias.detach()
    return kernel if bool((scale == 1).all()) else kernel * scale, bias.to(dtype) * scale


def hidden_units(trial: Trial, x: Inputs, head: Head, loss: Loss, check: bool) -> torch.Tensor:
    """The head's input, `[row, *tokens, member]`, checked against the model's outputs.

    Without `check`, the pass ends before the head wherever nothing after it is needed.
    """
    rows, pulled = count_rows(x), []
    if not check and not head.pools and head.token_axes <= 1:
        layer = _run(trial, x, [head.place], _stop)[1][head.place]
        shape = (rows, *[-1] * head.token_axes, len(head.kernel))
        return layer.units_last(layer.inputs).reshape(shape).to(head.kernel.dtype)

    def computed(place: Place, layer: LinearCall) -> torch.Tensor:
        result = layer.apply(layer.inputs)
        if not head.pools:
            return result
        torch.set_grad_enabled(True)
        pulled.append(result.requires_grad_())
        return result.clone()

    z, layers = _run(trial, x, [head.place], computed)
    layer = layers[head.place]
    hidden = layer.units_last(layer.inputs).detach().to(head.kernel.dtype)
    with torch.enable_grad():
        z = by_row(z, rows, head.place)
    if head.pools:
        signs = _contrast(z)
        pull = layer.units_last(torch.autograd.grad(z, pulled, signs.expand_as(z))[0])
        shares = (pull[..., 0] / (signs[0] * head.scale[0])).reshape(rows, -1, 1).to(hidden.dtype)
        hidden = (shares * hidden.reshape(rows, -1, hidden.shape[-1])).sum(1)
    if hidden.shape[:-1].numel() != z.shape[:-1].numel():
        raise ValueError(MISFIT)
    hidden = hidden.reshape(*z.shape[:-1], -1)
    _check(z.detach(), hidden, head, loss, layer)
    return hidden


def _check(
    z: torch.Tensor, hidden: torch.Tensor, head: Head, loss: Loss, layer: LinearCall
) -> None:
    """Refuse a head that is further from the outputs than rounding explains."""
    if not z.isfinite().all():
        raise ValueError("The model's output is not finite. Check x and the weights for NaN.")
    rounding = max(torch.finfo(a.dtype).eps for a in (z, layer.weight, head.scale))
    if z.device.type != "cpu":  # where float32 may be multiplied as TF32
        rounding = max(rounding, torch.finfo(torch.float16).eps)
    step = math.ceil(z.numel() / MOST_CHECKED_VALUES)
    z, hidden = (a.flatten(0, -2)[::step].to("cpu", head.kernel.dtype) for a in (z, hidden))
    with torch.autocast("cpu", enabled=False):
        products = hidden @ head.kernel
    gap = products + head.bias - z
    if loss.takes_labels and z.shape[-1] > 1:  # a softmax ignores a shift of all logits
        gap -= gap.mean(-1, keepdim=True)
    # Rounding errors grow with the sum, and with its terms, which may cancel.
    terms = hidden.abs().amax(0) * torch.maximum(head.kernel.amax(1), -head.kernel.amin(1))
    size = products.abs().max() + head.bias.abs().max() + terms.norm()
    if not gap.abs().max() <= max(4 * rounding, 1e-4) * size:
        raise ValueError(MISFIT)


def earlier_units(trial: Trial, x: Inputs, earlier: AdaptedLayer, head: Place) -> torch.Tensor:
    """The units that enter the `earlier` layer as members, `[member, row, *tokens, output]`.

    Member `j` is `m h_j J_j + z - J h`, where `J` is the Jacobian of the outputs `z` with respect
    to the `m` units `h`. A unit that has positions, such as a channel, is summed over them.
    """
    rows = count_rows(x)
    gates: list[torch.Tensor] = []

    def gated(place: Place, layer: LinearCall) -> torch.Tensor:
        units = layer.units_last(layer.inputs).detach()
        if units.shape[:-1].numel() % rows:
            raise ValueError("That layer does not have the rows first. Pass another depth=.")
        torch.set_grad_enabled(True)
        if not gates:  # which the layer's adapters share
            gates.append(units.new_ones(rows, 1, units.shape[-1], requires_grad=True))
        inputs = (units.reshape(rows, -1, units.shape[-1]) * gates[0]).reshape(units.shape)
        return layer.apply(layer.from_units_last(inputs)).contiguous()

    z = _run(trial, x, [earlier.place, *(one.down for one in earlier.adapters)], gated)[0]
    with torch.enable_grad():
        z = by_row(z, rows, head)
        if torch.autograd.grad(z[0].square().sum(), gates, retain_graph=True)[0][1:].any():
            raise ValueError(
                "At that layer the rows are not first, or they affect each other. Build the model "
                "with batch_first=True, or pass another depth=."
            )
        # The derivative by a unit's gate is h_j J_j, and rows do not mix, so all go back at once.
        totals = z.reshape(rows, -1).sum(0)
        pulls = [torch.autograd.grad(total, gates, retain_graph=True)[0] for total in totals]
    dtype = torch.promote_types(z.dtype, torch.float32)
    paths = torch.cat(pulls, dim=1).movedim(-1, 0).reshape(-1, *z.shape).to(dtype)
    return len(paths) * paths + (z.detach() - paths.sum(0))
