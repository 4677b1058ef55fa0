"""How many trials and rows to work on at once, and on which devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bvdjax import devices
from bvdjax.models.model import Model, Variables

CACHE = 2**20  # bytes of saved activations that keep a CPU core's work near its cache
WORKING = 4  # a step's peak memory, as a multiple of the activations saved for its gradient


class Cost(NamedTuple):
    """What one trial's training takes."""

    flops: float  # per row
    activations: int  # bytes per row, saved for the gradient
    weights: int  # bytes


class Layout(NamedTuple):
    chunk: int  # trials that one device trains at once
    piece: int  # rows in one forward pass
    threads: int  # chunks in flight

    def halved(self, rowwise: bool) -> "Layout | None":
        """A layout that needs half the memory, if there is one."""
        for name in ("threads", "chunk", "piece")[: 2 + rowwise]:
            if getattr(self, name) > 1:
                return self._replace(**{name: math.ceil(getattr(self, name) / 2)})
        return None


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cost(model: Model, variables: Variables, x: Any) -> Cost:
    """Read off a traced gradient, as the growth from 16 rows to 32. Nothing is run."""

    def saved(variables: Variables, x: jax.Array) -> Any:
        def outputs(params: Any) -> jax.Array:
            return model.apply({**variables, "params": params}, x, jax.random.key(0))[0]

        z, pull_back = jax.vjp(outputs, variables["params"])
        pull_back(z)  # traced for the sake of its operations
        return jax.tree.leaves(pull_back)

    small, large = (
        jax.make_jaxpr(saved)(variables, jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype))
        for rows in (16, 32)
    )
    activations = (nbytes(large.out_avals) - nbytes(small.out_avals)) // 16
    return Cost((_flops(large) - _flops(small)) / 16, max(activations, 1), nbytes(variables))


def _flops(jaxpr: Any) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        total += sum(_flops(inner) for inner in eqn.params.values() if hasattr(inner, "eqns"))
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            weights, axes = eqn.invars[1].aval, eqn.params["dimension_numbers"]
            if eqn.primitive.name == "dot_general":
                depth = math.prod(weights.shape[axis] for axis in axes[0][1])
            else:
                depth = weights.size // weights.shape[axes.rhs_spec[0]]
            total += 2 * eqn.outvars[0].aval.size * depth
    return total


def layout(
    cost: Cost, *, state: int, data: int, rows: int, trials: int, rowwise: bool, masked: bool
) -> Layout:
    """Fit the work to the machine: to a CPU's cache, or to an accelerator's memory.

    Args:
        state: Bytes of one trial's state and subset.
        data: Bytes of the inputs, which every device holds.
        rows: The batch size.
        trials: How many this process trains.
        masked: Whether the trials share their inputs.
    """
    free, count = devices.free_memory(), jax.local_device_count()
    # A state is held before a stretch, during it, after it, and by a save that is under way.
    room, fixed, per_row = 0.8 * free - data, 4 * state, WORKING * cost.activations
    piece, chunk, threads = rows, math.ceil(trials / count), 1
    if devices.on_cpu():
        threads = min(devices.cores(), trials) if count == 1 else 1
        # Narrow trials that share their inputs gain from one wide product. Others run alone.
        chunk = min(math.ceil(chunk / threads), CACHE // 2 // cost.weights + 1) if masked else 1
        cached = max(CACHE, 2 * cost.weights) // cost.activations + 1
        if cost.activations <= CACHE // 16:  # rows are the innermost axis, which must not be short
            cached = max(cached, 128)
        if rowwise and rows > 1.5 * cached:
            piece = cached
    if rowwise:
        piece = max(1, min(piece, int((room - fixed) // per_row)))
    fits = int(room // (fixed + piece * per_row))
    if room < state + piece * cost.activations:
        raise ValueError(
            f"One trial needs {(data + state + piece * cost.activations) / 1e9:.3g} GB, but the "
            f"device has {free / 1e9:.3g} GB free. Use a narrower network or a smaller batch_size."
        )
    threads = max(1, min(threads, fits))
    most, share = max(1, min(chunk, fits // threads)), math.ceil(trials / (count * threads))
    return Layout(math.ceil(share / math.ceil(share / most)), piece, threads)


def shardings() -> tuple[NamedSharding, NamedSharding]:
    """Split over this process's devices by trial, and copied to each of them."""
    mesh = Mesh(np.array(jax.local_devices()), ("trial",))
    return NamedSharding(mesh, PartitionSpec("trial")), NamedSharding(mesh, PartitionSpec())


def over_trials(function: Callable[..., Any]) -> Callable[..., Any]:
    """`vmap` over the first two arguments."""

    @functools.wraps(function)
    def mapped(state: Any, subset: Any, *shared: Any) -> Any:
        if len(jax.tree.leaves(state)[0]) > 1:
            return jax.vmap(lambda *own: function(*own, *shared))(state, subset)
        # A batch axis of one would keep XLA from folding a gradient's transposes into its products.
        own = jax.tree.map(lambda a: a[0], (state, subset))
        return jax.tree.map(lambda a: a[None], function(*own, *shared))

    return mapped


def over_devices(function: Callable[..., Any], split: int, copied: int) -> Any:
    """Jit a function of many trials, so that each device runs it on its share of them.

    Its first `split` arguments have trials on their first axis; the other `copied` ones do not.
    """
    by_trial, everywhere = shardings()
    places = (by_trial,) * split + (everywhere,) * copied
    if jax.local_device_count() > 1:
        # With check_vma, weights that start equal count as shared, and trials' gradients mix.
        function = jax.shard_map(
            function,
            mesh=by_trial.mesh,
            in_specs=tuple(place.spec for place in places),
            out_specs=by_trial.spec,
            check_vma=False,
        )
    return jax.jit(function, in_shardings=places, out_shardings=by_trial)


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
    )


def require_host_memory(size: int) -> None:
    """Trained weights are collected on the host, where stacking them takes a second copy."""
    if 2 * size > (free := psutil.virtual_memory().available):
        raise ValueError(
            f"The trials' weights need {2 * size / 1e9:.3g} GB, but the host has {free / 1e9:.3g} "
            "GB free. Use fewer trials, fewer recorded epochs or a narrower network."
        )
