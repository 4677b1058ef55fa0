"""Reading trials of a JAX model, within the memory that there is."""

import collections
import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax.errors import FlaxError

from bvdjax import checks, devices
from bvdjax.estimators.readout import Readout
from bvdjax.models import examples
from bvdjax.models.model import MISFIT, Model, check_head
from bvdjax.reading import jax_programs
from bvdjax.reading.jax_programs import Footprint, Reading, ReadingProgram
from bvdjax.reading.jax_weights import Chunk, StackedWeights
from bvdjax.reading.reader import Members, is_checked
from bvdjax.types import Array, Inputs, PyTree, Variables

# The most bytes and rows in a batch. Most test and training sets have more rows than that, and so
# share one compilation. Smaller ones are filled up to a power of two.
BATCH_BYTES = {"cpu": 2**26, "accelerator": 2**29}
BATCH_ROWS = {"cpu": jax_programs.TRACED_ROWS, "accelerator": 4096}
LEAST_ROWS = 8
# The most bytes of results to collect on the host while weights are streamed. The more there are,
# the less often each chunk of weights is sent again.
STREAMED_BYTES = 2**30


class JaxReader:
    """A `Reader` of a JAX model.

    The trials are shared among the local devices. If their weights do not fit there, they are
    streamed in chunks. If memory runs out all the same, the work is halved and tried again.

    Args:
        model: What `as_model` returns.
        variables: Stacked on the host, with trials first. A view from `np.broadcast_to` is shared
            by all trials, and is not copied for each.
    """

    def __init__(self, model: Model, variables: Variables) -> None:
        self._model, self._weights = model, StackedWeights(variables)
        self.trials = self._weights.trials
        kind = "cpu" if devices.on_cpu() else "accelerator"
        self._batch_rows = BATCH_ROWS[kind]
        self._batch_bytes = min(BATCH_BYTES[kind], devices.free_memory() // 16)
        self._last_layer: PyTree = None  # every trial's kernel and bias, on the host
        self._batches_read: collections.Counter[int] = collections.Counter()  # by trial

    def outputs(self, x: Inputs) -> Iterator[np.ndarray]:
        """The outputs, `[trial, row, *tokens, output]`, on some rows at a time."""
        return map(np.asarray, self._read(jax_programs.outputs, examples.inputs(x)))

    def members(self, x: Inputs, depth: int = 1) -> Iterator[Members]:
        """The members on some rows at a time: a `Readout` if they have one, or else an array."""
        x = examples.inputs(x)
        with _blaming_the_shapes(x):
            has_readout = examples.has_readout(self._model, self._weights.one_trial, x)
        if depth > 1 or not has_readout:
            for members in self._read(jax_programs.members, x, depth):
                yield members.swapaxes(1, 2)
            return
        footprint = self._footprint(self._program(jax_programs.readout), x)
        if self._last_layer is None:
            self._last_layer = jax.tree.map(
                lambda a: np.empty((self.trials, *a.shape), a.dtype), footprint.shapes[1:3]
            )
        for hidden in self._spans(self._hidden, x, footprint):
            yield Readout(hidden, *self._last_layer)

    def _program(self, reading: Reading, depth: int = 1) -> ReadingProgram:
        return jax_programs.program(reading, self._model, self._weights.structure, depth)

    def _footprint(self, program: ReadingProgram, x: Inputs) -> Footprint:
        with _blaming_the_shapes(x):
            return program.footprint(self._weights.one_trial, x)

    def _read(self, reading: Reading, x: Inputs, depth: int = 1) -> Iterator[Array]:
        program = self._program(reading, depth)
        return self._spans(lambda *batch: program(*batch)[0], x, self._footprint(program, x))

    def _hidden(self, chunk: Chunk, x: Inputs) -> jax.Array:
        """The last layer's input. Keeps that layer's weights, and checks it against the outputs."""
        trials = range(self.trials)[chunk.trials]
        batch = min(self._batches_read[trial] for trial in trials)
        if is_checked(batch, self._last_layer[0][0].size):
            hidden, kernel, bias, misfits = self._program(jax_programs.readout)(chunk, x)
            for trial in chunk.numbers[np.asarray(misfits) > 1]:
                check_head(self._model, self._weights.variables_of(trial), x)  # says why
                raise ValueError(MISFIT)
            if batch == 0:
                for kept, part in zip(*map(jax.tree.leaves, (self._last_layer, (kernel, bias)))):
                    kept[chunk.trials] = np.asarray(part)[: len(trials)]
        else:
            (hidden,) = self._program(jax_programs.hidden)(chunk, x)
        self._batches_read.update(trials)
        return hidden

    def _spans(
        self, read: Callable[[Chunk, Inputs], jax.Array], x: Inputs, footprint: Footprint
    ) -> Iterator[Array]:
        """`read` of all trials, `[trial, row, ...]`, on consecutive spans of whole batches."""
        count, start = examples.count(x), 0
        if 2 * self.trials * footprint.result > devices.host_memory():
            raise ValueError(
                f"One row's results take {self.trials * footprint.result / 1e9:.3g} GB for all "
                "trials, which the host cannot hold. Use fewer trials, shorter rows or depth=1."
            )
        while start < count:
            rows = self._rows_per_batch(count, footprint)
            stop = min(start + rows * self._batches_per_span(rows, footprint), count)
            try:
                span = self._span(read, x, range(start, stop), rows)
            except (MemoryError, RuntimeError, ValueError) as error:
                if not devices.out_of_memory(error):
                    raise
                self._halve(rows, footprint, error)
            else:
                start = stop
                yield span

    def _row_bytes(self, footprint: Footprint) -> int:
        return max(self._weights.per_device * footprint.result, footprint.largest, 1)

    def _rows_per_batch(self, count: int, footprint: Footprint) -> int:
        fitting = min(self._batch_bytes // self._row_bytes(footprint), self._batch_rows)
        rounded_down = 2 ** (max(fitting, 1).bit_length() - 1)  # to a power of two
        rounded_up = 2 ** (count - 1).bit_length()
        return min(rounded_down, max(rounded_up, LEAST_ROWS))

    @property
    def _stays_on_device(self) -> bool:
        return self._weights.all_fit and jax.local_device_count() == 1 and not devices.on_cpu()

    def _batches_per_span(self, rows: int, footprint: Footprint) -> int:
        if self._stays_on_device:
            return 1
        room = self._batch_bytes
        if not self._weights.all_fit:
            room = min(STREAMED_BYTES, devices.host_memory() // 8)
        return max(1, room // (self.trials * rows * footprint.result))

    def _span(
        self, read: Callable[[Chunk, Inputs], jax.Array], x: Inputs, span: range, rows: int
    ) -> Array:
        results = None
        for chunk in self._weights.chunks():
            for offset in range(0, len(span), rows):
                real = span[offset : offset + rows]
                filled = np.arange(real.start, real.start + rows).clip(max=real.stop - 1)
                batch = read(chunk, examples.take(x, filled))
                if self._stays_on_device:
                    return batch[:, : len(real)]
                if results is None:
                    results = np.empty((self.trials, len(span), *batch.shape[2:]), batch.dtype)
                place = results[chunk.trials, offset : offset + rows]
                place[...] = np.asarray(batch)[: len(place), : len(real)]
        assert results is not None
        return results

    def _halve(self, rows: int, footprint: Footprint, error: Exception) -> None:
        """Halve the chunk of weights or the batch, whichever takes more memory."""
        weights = self._weights
        batch_bytes = rows * self._row_bytes(footprint)
        weights_are_larger = weights.per_device * weights.trial_bytes > batch_bytes
        if weights.per_device > 1 and (weights_are_larger or rows == 1):
            weights.halve()
        elif rows > 1:
            self._batch_rows = rows // 2
        else:
            raise ValueError(
                "The device ran out of memory on one row of one trial. Free the memory that other "
                "arrays or programs hold there, or set JAX_PLATFORMS=cpu to use the host."
            ) from error


@contextlib.contextmanager
def _blaming_the_shapes(x: Inputs) -> Iterator[None]:
    """A context for tracing a model, which turns its library's errors into advice."""
    try:
        yield
    except (TypeError, FlaxError) as error:
        raise ValueError(
            f"The model cannot run on x of shape {jax.tree.map(np.shape, x)} with these "
            f"parameters ({str(error).splitlines()[0]}). Shape x as in training. Pass a list "
            "with each trial's variables, BatchNorm's included, or stack them on axis 0."
        ) from error


def stacked(model: Model, parameters: PyTree) -> Variables:
    """The trials' variables on the host, from a list of trials or a tree that is stacked already.

    A leaf that all trials in a list have in common, such as a frozen one, is not copied.
    """
    trials = [model.adopt(trial) for trial in parameters] if isinstance(parameters, list) else []
    # A list of unlike things is no list of trials, but a stacked model's list of layers.
    if len({tuple(map(np.shape, jax.tree.leaves(trial))) for trial in trials}) == 1:
        distinct = {id(leaf): leaf for leaf in jax.tree.leaves(trials)}
        devices.require_host_memory(sum(getattr(a, "nbytes", 0) for a in distinct.values()) // 2)
        variables = jax.tree.map(_stack, *trials)
    else:
        variables = jax.device_get(model.adopt(parameters))
    for path, leaf in jax.tree.leaves_with_path(variables["params"]):
        checks.finite(f"The parameter {jax.tree_util.keystr(path)}", np.asarray(leaf))
    return variables


def _stack(*leaves: Array) -> np.ndarray:
    if all(leaf is leaves[0] for leaf in leaves):
        return np.broadcast_to(leaves[0], (len(leaves), *np.shape(leaves[0])))
    return np.stack(leaves)
