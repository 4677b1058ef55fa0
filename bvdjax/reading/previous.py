"""Trained weights to readouts and terms, a batch of examples at a time."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jax import lax

from bvdjax import checks, devices, sharding
from bvdjax.estimators.arguments import Problem, checked
from bvdjax.estimators.blocks import VECTOR, all_finite, join, measure
from bvdjax.estimators.decomposition import Decomposition, summarise
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import Margins
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.terms import TERMS
from bvdjax.models import examples
from bvdjax.models.adapters import as_model
from bvdjax.models.cost import cost
from bvdjax.models.model import MISFIT, Model, Variables, misfit
from bvdjax.training.checkpoints import Checkpoints

# Bytes, at most, of all trials' hidden units for one batch, and of one trial's activations.
BATCH = {"cpu": 2**26, "accelerator": 2**29}
MOST_SLOTS = 256


@functools.lru_cache(maxsize=8)
def _reading(model: Model) -> Any:
    """The compiled function from all trials' variables and a batch to readouts and misfits."""

    def read(variables: Variables, x: jax.Array) -> tuple[Readout, jax.Array]:
        with jax.default_matmul_precision("highest"):
            outputs, readout = model.readout(variables, x)
        gap = jnp.zeros(()) if model.trusted else misfit(outputs, readout)
        return readout._replace(hidden=readout.hidden.reshape(-1, len(readout.kernel))), gap

    return sharding.over_devices(lambda vs, x: lax.map(lambda v: read(v, x), vs), 1, 1)


class Reader:
    """Reads every trial's last layer on `x`, checking that it reproduces the model's output."""

    def __init__(self, model: Model, variables: Variables, x: np.ndarray) -> None:
        self.x, self.trials = x, len(jax.tree.leaves(variables)[0])
        one = jax.eval_shape(lambda tree: jax.tree.map(lambda a: a[0], tree), variables)
        try:
            self.tokens, self.members, self.outputs = examples.output_shape(model, one, x)
        except (TypeError, FlaxError) as error:
            raise ValueError(
                f"The model cannot run on x of shape {x.shape} with these parameters "
                f"({str(error).splitlines()[0]}). Shape x as in training. Pass a list with each "
                "trial's variables, BatchNorm's included, or stack them on axis 0."
            ) from error
        hidden = 4 * self.trials * math.prod(self.tokens) * self.members
        per_row = max(hidden, cost(model, one, x).activations)
        most = max(1, BATCH["cpu" if devices.on_cpu() else "accelerator"] // per_row)
        self.rows = math.ceil(len(x) / math.ceil(len(x) / most))
        if 2 * VECTOR < self.rows < len(x) // 8:  # so that the estimator's blocks need not overlap
            self.rows -= self.rows % (2 * VECTOR)

        self.read = _reading(model)
        spare = -self.trials % jax.local_device_count()
        if spare:
            variables = jax.tree.map(
                lambda a: np.concatenate([a, a[:1].repeat(spare, 0)]), variables
            )
        self.variables = jax.device_put(variables, sharding.shardings()[0])

    def batches(self, start: int = 0) -> Iterator[tuple[int, Readout]]:
        """Each batch's first row and readout. The last batch is filled up with copies."""
        for first in range(start, len(self.x), self.rows):
            x = self.x.take(range(first, first + self.rows), axis=0, mode="clip")
            readout, gap = self.read(self.variables, x)
            if (np.asarray(gap) > 1).any():
                raise ValueError(MISFIT)
            if jax.local_device_count() > 1 or devices.on_cpu():
                readout = jax.tree.map(lambda a: np.asarray(a)[: self.trials], readout)
            yield first, readout

    def whole(self) -> Readout:
        count = len(self.x) * math.prod(self.tokens)
        devices.require_host_memory(4 * self.trials * count * self.members)
        parts = [jax.device_get(readout) for _, readout in self.batches()]
        return parts[0]._replace(hidden=np.hstack([part.hidden for part in parts])[:, :count])

    def predictions(self) -> np.ndarray:
        parts = [np.asarray(readout.outputs()) for _, readout in self.batches()]
        return np.hstack(parts).reshape(self.trials, -1, *self.tokens, self.outputs)[
            :, : len(self.x)
        ]


def decompose_model(
    model: Any,
    parameters: Any,
    x: Any,
    y: Any,
    loss: str | Loss,
    *,
    weights: Any = None,
    truth: Any = None,
    member_weights: Any = None,
    groups: Any = None,
    per_example: bool = False,
    per_member: bool = False,
    unbiased: bool = False,
) -> Decomposition:
    """Decompose the risk of trials that you trained yourself, in bounded memory.

    Args:
        model: A Flax module, or what `from_linen`, `from_nnx` or `from_function` returns.
        parameters: A list with each trial's parameters, or one pytree stacked on its first axis.
            For Linen, variables or a `TrainState`; for NNX, modules. The trials should have
            started from one initialisation, so that their units correspond.
        x, y: The test set. If the model has an output per token, each token is an example.
        weights: Per row or per token; 0 masks padding. Other arguments are as in `decompose`.
    """
    model, x = as_model(model), examples.inputs(x)
    trials = [model.adopt(trial) for trial in parameters] if isinstance(parameters, list) else []
    # A list of unlike things is no list of trials, but a stacked model's list of layers.
    if len({tuple(map(np.shape, jax.tree.leaves(trial))) for trial in trials}) == 1:
        variables = jax.tree.map(lambda *leaves: np.stack(leaves), *trials)
    else:
        variables = model.adopt(parameters)
    reader = Reader(model, variables, x)
    for path, leaf in jax.tree.leaves_with_path(variables["params"]):
        checks.finite(f"The parameter {jax.tree_util.keystr(path)}", np.asarray(leaf))
    loss = examples.network_loss(loss)
    found = margins_of(reader, y, loss, weights, truth, member_weights, groups, per_member)
    return summarise(
        *found, loss, per_example=per_example, per_member=per_member, unbiased=unbiased
    )


def margins_of(
    reader: Reader,
    y: Any,
    loss: Loss,
    weights: Any = None,
    truth: Any = None,
    member_weights: Any = None,
    groups: Any = None,
    per_member: bool = False,
    saved: tuple[Checkpoints, str] | None = None,
    spare: int = 0,
) -> tuple[dict[str, Margins], np.ndarray]:
    """The terms' margins, and the examples' weights.

    Args:
        saved: Names a checkpoint to keep.
        spare: How many predictions may go to waste so that narrow models share one compilation.
    """
    shape = len(reader.x), reader.tokens, reader.outputs
    y, by_row = examples.targets(y, weights, loss, *shape)
    truth = truth if truth is None else examples.targets(truth, weights, loss, *shape)[0]
    rows, tokens = by_row.shape
    slots = _slots(reader, spare)
    checkpoints, name = saved or (Checkpoints(), "")
    found = checkpoints.load(name, dict.fromkeys(TERMS, Margins(*np.zeros((3, 1)))))
    start = len(found["risk"].by_example) // tokens if found else 0
    for first, readout in reader.batches(start):
        at = np.arange(first, first + reader.rows)

        def cut(a: Any, at: np.ndarray = at) -> Any:
            return a if a is None else a.take(at, 0, mode="clip").reshape(len(at) * tokens, -1)

        problem: Problem = checked(
            readout, cut(y), loss, truth=cut(truth), member_weights=member_weights, groups=groups
        )[0]
        real = cut(by_row).ravel() * (at < rows).repeat(tokens)
        part = measure(_filled(problem, slots)._replace(example_weights=real), loss, per_member)
        if slots:
            part = {k: v._replace(by_member=v.by_member[: reader.members]) for k, v in part.items()}
        found = join([found, part]) if found else part
        checkpoints.offer({name: found.copy})
    found = {k: v._replace(by_example=v.by_example[: rows * tokens]) for k, v in found.items()}
    if not all_finite(found):  # no error, as the other terms hold and may have taken hours
        warnings.warn(
            f"Some units' {loss.name} loss overflows or leaves its domain, so some terms are not "
            "finite. Merge the units with groups=, or use a narrower network.",
            stacklevel=3,
        )
    return found, by_row.ravel()


def _slots(reader: Reader, spare: int) -> int:
    """A count of members that does not depend on the model's, or 0 if the model has more."""
    per_member = reader.trials * len(reader.x) * math.prod(reader.tokens)
    most = min(MOST_SLOTS, spare // (per_member * reader.outputs), BATCH["cpu"] // (4 * per_member))
    return most if reader.members <= most else 0


def _filled(problem: Problem, slots: int) -> Problem:
    """A readout's members, repeated up to `slots`. The copies of a member share its weight."""
    if not slots:
        return problem
    (hidden, kernel, bias), members = problem.predictions, problem.shape.members
    index = np.arange(slots) % members
    kernel = np.asarray(kernel, np.float64) * (members / slots)  # as units scale by their count
    return problem._replace(
        predictions=Readout(hidden.take(index, 2), kernel.take(index, 1), bias),
        member_weights=1 / (members * np.bincount(index)[index]),
    )
