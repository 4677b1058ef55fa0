"""Recognising a user's code by what it computes, which library upgrades leave as it was."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bvdjax.estimators.losses import Loss
from bvdjax.estimators.readout import Readout
from bvdjax.models import examples
from bvdjax.models.model import Model, is_key
from bvdjax.types import Inputs, PyTree, Variables

# A result in a few numbers: its `size`, its `norm`, some random `projections`, and the `tolerance`,
# the share of the norm by which rounding may move them. An optimiser's also has the `noise` that
# rounding was seen to add, which is all there is to a step that should be zero.
type Signature = dict[str, Any]

TOLERANCE = 3e-4
GRADIENT_TOLERANCE = 1e-2  # rounding can flip a ReLU, which moves a gradient more than an output
SIXTEEN_BIT_TOLERANCE = 5e-2
NUDGE = 1 + 1e-6  # arguments times this round differently, which shows how large rounding is
NOISE_MARGIN = 5
PERIOD = 8191  # of the random vectors that results are projected on
OPTIMIZER_STEPS = 16, 1024  # the first ones, and how many more are spread over the whole training
# At 0 a weight decay acts alone; small gradients bring out an epsilon, and large ones clipping.
GRADIENT_SIZES = 0, 1e-8, 1e-4, 1, 1e3


def signature(function: Callable[..., PyTree], *arguments: PyTree) -> Signature:
    """The signature of a traceable function's result."""
    return _signatures(lambda *values: {"result": function(*values)}, *arguments)["result"]


def same(a: Signature, b: Signature) -> bool:
    """Whether two results differ by no more than rounding."""
    gap = np.abs(np.subtract([a["norm"], *a["projections"]], [b["norm"], *b["projections"]])).max()
    alike = (a["size"], a["tolerance"]) == (b["size"], b["tolerance"])
    noise = max(a.get("noise", 0), b.get("noise", 0))
    return alike and bool(gap <= a["tolerance"] * a["norm"] + noise)


def of_model(model: Model, x: Inputs) -> dict[str, Signature]:
    """Its initial weights, and what it computes on `x` in both modes, with its gradient."""

    has_readout = examples.has_readout(model, jax.eval_shape(model.init, jax.random.key(0), x), x)

    def probe(params: PyTree, x: Inputs) -> dict[str, PyTree]:
        key = jax.random.key(0, impl="threefry2x32")
        initial = model.init(key, x)
        variables = {**initial, "params": params}

        def in_training(params: PyTree) -> tuple[jax.Array, Variables]:
            return model.apply({**variables, "params": params}, x, key)

        outputs, pull_back, updated = jax.vjp(in_training, params, has_aux=True)
        return {
            "initial weights": initial,
            "outputs": model.evaluate(variables, x),
            "members": model.readout(variables, x)[1].hidden if has_readout else (),
            "outputs in training": outputs,
            "state": {name: tree for name, tree in updated.items() if name != "params"},
            "gradient": pull_back(arbitrary(outputs, seed=1)),
        }

    # Not at the initial weights, where a layer that starts at zero would hide all before it.
    return _signatures(probe, arbitrary(parameter_shapes(model, x)), x)


def of_optimizer(
    optimizer: optax.GradientTransformationExtraArgs, shapes: PyTree, updates: int
) -> dict[str, Signature]:
    """Samples of its steps all through training, under gradients of mixed sizes and of each size.

    They are taken on a miniature of the parameters, unless it holds arrays of their own shapes.
    """
    miniature = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(tuple(min(n, 3) for n in a.shape), a.dtype), shapes
    )
    try:
        return _of_optimizer_on(optimizer, miniature, updates)
    except (TypeError, ValueError):  # such as a pruning mask, which fits no miniature
        return _of_optimizer_on(optimizer, shapes, updates)


def _of_optimizer_on(
    optimizer: optax.GradientTransformationExtraArgs, shapes: PyTree, updates: int
) -> dict[str, Signature]:
    first, later = OPTIMIZER_STEPS
    counts = np.union1d(np.arange(first), np.linspace(0, updates - 1, later)).astype(np.int32)
    rng = np.random.RandomState(0)
    mixed = 10.0 ** rng.permutation(np.linspace(-6, 3, len(counts)))
    wobble = rng.uniform(0.2, 2, len(counts))  # constant gradients would hide Adam's b1 and b2
    sizes = np.stack([mixed, *(size * wobble for size in GRADIENT_SIZES)]).astype(np.float32)

    def probe(params: PyTree, direction: PyTree) -> dict[str, PyTree]:
        def step(state: PyTree, at: PyTree) -> tuple[PyTree, jax.Array]:
            count, size = at

            def objective(params: PyTree) -> jax.Array:
                return size * optax.tree.norm(optax.tree.sub(params, direction), squared=True)

            state = jax.tree.map_with_path(lambda path, a: _set_count(path, a, count), state)
            value, gradient = jax.value_and_grad(objective)(params)
            change, state = optimizer.update(
                gradient, state, params, value=value, grad=gradient, value_fn=objective
            )
            return state, jnp.concatenate([_folded(a) for a in jax.tree.leaves(change)])

        def training(sizes: jax.Array) -> jax.Array:
            return lax.scan(step, optimizer.init(params), (counts, sizes))[1]

        changes, *steady = lax.map(training, sizes)
        lengths = jnp.linalg.norm(changes, axis=1, keepdims=True) + 1e-12
        return {
            "directions": changes / lengths,
            # In logarithms, a small late step counts as much as a large early one.
            "steps": jnp.log(lengths / lengths.max()),
            "longest step": lengths.max(),
            **{f"steps at gradients of {size:g}": own for size, own in zip(GRADIENT_SIZES, steady)},
        }

    return _signatures(probe, arbitrary(shapes), arbitrary(shapes, seed=1), with_noise=True)


def _folded(array: jax.Array, most: int = 81) -> jax.Array:
    """The array as a vector, summed in pieces if it has over `most` values."""
    length = min(array.size, most) or 1
    return jnp.pad(array.ravel(), (0, -array.size % length)).reshape(-1, length).sum(0)


def of_augment(augment: Callable[[jax.Array, Inputs], Inputs], x: Inputs) -> dict[str, Signature]:
    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), 16)
    return _signatures(lambda x: {"inputs": lax.map(lambda key: augment(key, x), keys)}, x)


def of_penalty(
    penalty: Callable[[PyTree, Readout], jax.Array], model: Model, x: Inputs
) -> dict[str, Signature]:
    def probe(params: PyTree, x: Inputs) -> dict[str, PyTree]:
        variables = {**model.init(jax.random.key(0), x), "params": params}
        hidden, kernel, bias = model.readout(variables, x)[1]
        one_trial = Readout(hidden.reshape(-1, len(kernel)), kernel, bias)
        readout = jax.tree.map(lambda a: a[None], one_trial)
        value, gradient = jax.value_and_grad(penalty, (0, 1))(params, readout)
        return {"value": value, "gradient": gradient}

    return _signatures(probe, arbitrary(parameter_shapes(model, x)), x)


def of_loss(loss: Loss, outputs: int) -> dict[str, Signature]:
    """Its divergences between predictions of either sign, since it may take only one of them."""
    z = np.random.RandomState(0).uniform(0.1, 2, (2, outputs, 8)).astype(np.float32)
    z = np.concatenate([z, -z, z / (2 * outputs)], axis=2)
    return _signatures(lambda a, b: {"divergence": loss.divergence_from(a)([b])}, *z)


def parameter_shapes(model: Model, x: Inputs) -> PyTree:
    return jax.eval_shape(model.init, jax.random.key(0), x)["params"]


def arbitrary(shapes: PyTree, seed: int = 0) -> PyTree:
    """Values of a plausible size for weights of these shapes, the same under any library."""
    rng = np.random.RandomState(seed)  # NumPy promises never to change this stream

    def fill(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.ndim < 2:  # positive, as it may be a scale
            return np.asarray(rng.uniform(0.2, 1, like.shape), like.dtype)
        values = np.resize(rng.standard_normal(min(like.size, PERIOD)), like.shape)
        return (values / np.sqrt(like.size / like.shape[-1])).astype(like.dtype)

    return jax.tree.map(fill, shapes)


def _set_count(path: jax.tree_util.KeyPath, leaf: jax.Array, count: jax.Array) -> jax.Array:
    """Optax keeps the step, on which schedules depend, in fields with these names."""
    is_count = jax.tree_util.keystr(path[-1:], simple=True) in ("count", "step", "gradient_step")
    return jnp.full_like(leaf, count) if is_count else leaf


def _signatures(
    probe: Callable[..., dict[str, PyTree]], *arguments: PyTree, with_noise: bool = False
) -> dict[str, Signature]:
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(probe).trace(*arguments)
        # It runs once, so optimising it would take longer than it saves.
        compiled = traced.lower().compile({"xla_backend_optimization_level": 0})
    results = compiled(*arguments)
    sixteen_bits = "f16[" in str(traced.jaxpr)
    signatures = {}
    for name, result in results.items():
        tolerance = GRADIENT_TOLERANCE if name == "gradient" else TOLERANCE
        signatures[name] = _summed_up(result, SIXTEEN_BIT_TOLERANCE if sixteen_bits else tolerance)
    if with_noise:
        nudged = compiled(*jax.tree.map(lambda a: (a * NUDGE).astype(a.dtype), arguments))
        for name, result in results.items():
            moved = _summed_up(result - nudged[name], 0)["norm"]
            signatures[name]["noise"] = NOISE_MARGIN * moved
    return signatures


def _summed_up(tree: PyTree, tolerance: float) -> Signature:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)]
    values = np.concatenate([[], *(np.asarray(leaf, np.float64).ravel() for leaf in leaves)])
    values[~np.isfinite(values)] = 0
    folded = np.pad(values, (0, -len(values) % PERIOD)).reshape(-1, PERIOD).sum(0)
    projections = np.random.RandomState(2).standard_normal((4, PERIOD)) @ folded
    norm = max(np.linalg.norm(values), np.linalg.norm(folded))
    return {
        "size": len(values),
        "norm": float(norm),
        "projections": projections.tolist(),
        "tolerance": tolerance,
    }
