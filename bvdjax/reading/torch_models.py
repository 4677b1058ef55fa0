"""Reading trials of a PyTorch model, on its own device. Imported only for such a model."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from bvdjax import devices
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.readout import Readout
from bvdjax.reading import torch_members
from bvdjax.reading.batches import count_rows
from bvdjax.reading.reader import Members, is_checked
from bvdjax.reading.torch_layers import Watch
from bvdjax.reading.torch_members import AdaptedLayer, Head
from bvdjax.reading.torch_trials import Trial, as_tensors, map_tensors
from bvdjax.types import Inputs

BATCH_BYTES = {"cpu": 2**24, "accelerator": 2**29}  # of the largest tensor in a forward pass
SPAN_BYTES = 2**26  # of all trials' results, which are collected before they are handed on
WEIGHTS_SHARE = 0.25  # of a GPU's free memory, within which state dicts stay on it
OUT_OF_MEMORY = (
    "PyTorch ran out of memory on one row. Use shorter rows, or free the device: JAX takes most of "
    "a GPU unless XLA_PYTHON_CLIENT_PREALLOCATE=false is set before it starts."
)

# From a trial's number and a batch to that trial's results, with rows first.
type Reading = Callable[[int, Inputs], torch.Tensor]


def forked_generators(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """A context that restores PyTorch's random generators. Even a DataLoader draws from them."""
    places = {tensor.device for tensor in model.parameters()}
    accelerators = [place for place in places if place.type not in ("cpu", "meta")]
    kind = accelerators[0].type if accelerators else "cpu"
    return torch.random.fork_rng(accelerators, device_type=kind)


class TorchReader:
    """A `Reader` of a PyTorch model. If the device runs out of memory, it halves its batches.

    Args:
        model: The module.
        parameters: A module or a state dict, or a list with one for each trial. None means `model`.
        loss: Under a loss for classes, a single output `z` stands for the logits `(0, z)`.
        output: Chooses among several outputs, as in `decompose_model`.
    """

    def __init__(
        self, model: torch.nn.Module, parameters: object, loss: Loss, output: object = None
    ) -> None:
        if not isinstance(parameters, list | tuple | Iterator | torch.nn.ModuleList):
            parameters = [model if parameters is None else parameters]
        self._trials = [Trial(model, weights, output, loss.takes_labels) for weights in parameters]
        if not self._trials:
            raise ValueError("parameters is empty. Pass a module or a state dict for each trial.")
        self.trials, self._loss = len(self._trials), loss
        device = self._trials[0].device
        self._batch_bytes = BATCH_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        self._keeps_weights = device.type == "cpu"
        if device.type == "cuda":
            room = WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]
            self._keeps_weights = sum(trial.bytes_to_move for trial in self._trials) < room
        self._most_rows = math.inf
        self._batches_read = [0] * self.trials
        # What the first row shows, and later batches reuse:
        self._layers_by_depth: dict[int, list[AdaptedLayer]] = {}  # each trial's
        self._heads: list[Head] = []
        self._last_layer: tuple[np.ndarray, ...] = ()  # all trials' kernels and biases
        self._growth: dict[object, tuple[float, float]] = {}

    def outputs(self, x: Inputs) -> Iterator[np.ndarray]:
        """The outputs, `[trial, row, *tokens, output]`, on some rows at a time."""
        x = _inputs(x)
        heads = self._layers(x, depth=1)

        def read(number: int, batch: Inputs) -> torch.Tensor:
            z, head = self._trials[number](batch), heads[number].place
            return self._with_both_logits(torch_members.by_row(z, count_rows(batch), head))

        return self._spans("outputs", read, x)

    def members(self, x: Inputs, depth: int = 1) -> Iterator[Members]:
        """The members on some rows at a time: a `Readout`, or an array if `depth` is over 1."""
        x = _inputs(x)
        if not self._heads and (depth == 1 or self._loss.takes_labels):
            self._measure_heads(x)  # which at any depth refuses outputs that are no logits
        if depth == 1:
            return (Readout(h, *self._last_layer) for h in self._spans(1, self._hidden_units, x))
        heads, layers = self._layers(x, depth=1), self._layers(x, depth)

        def read(number: int, batch: Inputs) -> torch.Tensor:
            trial, layer, head = self._trials[number], layers[number], heads[number].place
            members = torch_members.earlier_units(trial, batch, layer, head)
            return self._with_both_logits(members.swapaxes(0, 1))

        return (members.swapaxes(1, 2) for members in self._spans(depth, read, x))

    def _each_trial[Value](self, function: Callable[[int, Trial], Value]) -> list[Value]:
        values = []
        for number, trial in enumerate(self._trials):
            with trial.loaded(self._keeps_weights):
                values.append(function(number, trial))
        return values

    def _layers(self, x: Inputs, depth: int) -> list[AdaptedLayer]:
        if depth not in self._layers_by_depth:
            row = _rows(x, 0, 1)
            layers = self._each_trial(lambda _, trial: torch_members.find_layer(trial, row, depth))
            if len(shapes := {layer.place.weight_shape for layer in layers}) > 1:
                raise ValueError(
                    f"The trials' layers have the different shapes {sorted(shapes)}, so their "
                    "units do not correspond. Pass trials of one architecture."
                )
            self._layers_by_depth[depth] = layers
        return self._layers_by_depth[depth]

    def _measure_heads(self, x: Inputs) -> None:
        row, layers = _rows(x, 0, 1), self._layers(x, depth=1)
        self._heads = self._each_trial(
            lambda number, trial: torch_members.measure_head(trial, row, layers[number])
        )
        with self._trials[0].loaded(self._keeps_weights):
            self._hidden_units(0, row)
        kernels, biases = zip(*((head.kernel, head.bias) for head in self._heads))
        # One trial's kernel stays a view, which for a language model saves hundreds of megabytes.
        stacked = (a[0][None] if self.trials == 1 else torch.stack(a) for a in (kernels, biases))
        self._last_layer = tuple(self._with_both_logits(part).numpy() for part in stacked)

    def _hidden_units(self, number: int, batch: Inputs) -> torch.Tensor:
        head = self._heads[number]
        check = is_checked(self._batches_read[number], head.kernel.numel())
        return torch_members.hidden_units(self._trials[number], batch, head, self._loss, check)

    def _with_both_logits(self, z: torch.Tensor) -> torch.Tensor:
        is_binary = self._loss.takes_labels and z.shape[-1] == 1
        return torch.cat([torch.zeros_like(z), z], dim=-1) if is_binary else z

    def _row_bytes(self, name: object, read: Reading, x: Inputs) -> tuple[float, float]:
        """A row's bytes in the largest tensor of a pass, and in the results of all trials."""
        row, sizes = _rows(x, 0, 1), []
        map_tensors(lambda tensor: sizes.append(tensor.numel()), row)
        if name not in self._growth:  # in proportion to the inputs, as sequences differ in length
            with self._trials[0].loaded(self._keeps_weights), Watch() as watch:
                results = self.trials * read(0, row).nbytes
            self._growth[name] = watch.largest / sum(sizes), results / sum(sizes)
        largest, of_results = self._growth[name]
        return largest * sum(sizes), of_results * sum(sizes)

    def _spans(self, name: object, read: Reading, x: Inputs) -> Iterator[np.ndarray]:
        """`read` of all trials, `[trial, row, ...]`, on consecutive spans of whole batches."""
        count, start = count_rows(x), 0
        largest, results = self._row_bytes(name, read, x)
        while start < count:
            span_rows = min(max(1, int(SPAN_BYTES // results)), count - start)
            fitting = min(self._batch_bytes // largest, self._most_rows, span_rows)
            rows = max(1, int(fitting))
            try:
                span = self._span(read, _rows(x, start, start + span_rows), rows)
            except (MemoryError, RuntimeError) as error:
                if not (isinstance(error, torch.OutOfMemoryError) or devices.out_of_memory(error)):
                    raise
                if rows == 1:
                    raise ValueError(OUT_OF_MEMORY) from error
                self._most_rows = rows // 2
            else:
                start += span_rows
                yield span

    def _span(self, read: Reading, x: Inputs, rows: int) -> np.ndarray:
        def read_trial(number: int, trial: Trial) -> torch.Tensor:
            parts = []
            for start in range(0, count_rows(x), rows):
                part = read(number, _rows(x, start, start + rows))
                parts.append(part.to("cpu", torch.promote_types(part.dtype, torch.float32)))
                self._batches_read[number] += 1
            return torch.cat(parts)

        return torch.stack(self._each_trial(read_trial)).numpy()


def _inputs(x: Inputs) -> Inputs:
    x, lengths = as_tensors(x), set()
    map_tensors(lambda tensor: lengths.add(len(tensor)), x)
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"The tensors in x have {sorted(lengths)} rows. Give each one row for each example, "
            "and at least one."
        )
    return x


def _rows(x: Inputs, start: int, stop: int) -> Inputs:
    return map_tensors(lambda tensor: tensor[start:stop], x)
