"""The one interface through which every JAX model is trained and read out."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bvdjax import checks
from bvdjax.estimators.readout import Readout
from bvdjax.models import tuning
from bvdjax.models.factors import NoReadout
from bvdjax.models.layers import InsideLoop
from bvdjax.models.outputs import Choice
from bvdjax.models.program import ModelGraph
from bvdjax.models.tracing import Forward, MemberLayout, Trace, trace
from bvdjax.types import Inputs, PyTree, Variables

MISFIT = (
    "The readout does not reproduce the model's output, so something follows the layer that it "
    "describes. Leave out readout=, and the last layer is found for you; or make it return that "
    "layer's (hidden, kernel, bias)."
)


@dataclasses.dataclass(eq=False)
class Edition:
    """Shared by models that compute the same in evaluation, whatever weights they start from.

    Attributes:
        shapes: Those of the variables and inputs on which one of them was first traced.
        digest: Of that trace.
    """

    shapes: tuple[Variables, Inputs] | None = None
    digest: bytes = b""


@dataclasses.dataclass(frozen=True)
class Model:
    """A model that ends in a linear layer. Made by `from_linen`, `from_function` and their like.

    Its methods are pure functions of one trial's variables. Their outputs are always
    `[row, *tokens, output]`. Models that evaluate alike are equal, even if they train differently.

    Attributes:
        init: `(key, x)` to variables.
        forward: `(variables, x, key, training)` to all that the model returns, and new variables.
        adopt: One trial's parameters, in the form that its user has them, to variables.
        output: Picks the prediction, if the model returns several things.
        layer: The path of the last layer's weights, if the user names it.
        last_layer: `(variables, x)` to a `Readout`, for a model that gives its own.
        logits: Whether the loss reads the outputs as logits. A final softmax, log_softmax or
            sigmoid is then left out, and a single logit `z` becomes `(0, z)`.
        rowwise: Whether each row's output is a fixed function of that row alone. Then a batch may
            be split, or padded with rows of no weight.
        trusted: Whether `last_layer` gives the outputs by construction, and so needs no check.
        rate_scale: Multiplies the learning rate of the paper's optimiser.
        dtype: What floating-point inputs are stored as.
        edition: Stands for `forward` and `last_layer` when models are compared.

    Example:
        >>> import bvdjax, numpy as np
        >>> model = bvdjax.from_function(lambda params, x: 2 * x @ params)
        >>> z, readout = model.readout(model.adopt(np.ones((3, 1))), np.ones((1, 3)))
        >>> z.tolist(), readout.hidden.tolist()
        ([[6.0]], [[2.0, 2.0, 2.0]])
    """

    init: Callable[[jax.Array, Inputs], Variables] = dataclasses.field(compare=False)
    forward: Forward = dataclasses.field(compare=False)
    adopt: Callable[[PyTree], Variables] = dataclasses.field(compare=False)
    output: Choice = None
    layer: str | None = None
    last_layer: Callable[[Variables, Inputs], Readout] | None = dataclasses.field(
        default=None, compare=False
    )
    logits: bool = False
    rowwise: bool = False
    trusted: bool = False
    rate_scale: float = 1
    dtype: DTypeLike = jnp.float32
    edition: Edition = dataclasses.field(default_factory=Edition)

    def __post_init__(self) -> None:
        if callable(self.output):  # what it picks may change, and no digest covers that
            object.__setattr__(self, "edition", Edition())

    def digest(self, variables: Variables, x: Inputs) -> bytes:
        """A hash of the program that evaluates the model now, on arrays of these shapes."""

        def evaluate(variables: Variables, x: Inputs, key: jax.Array) -> PyTree:
            returned = jax.tree.leaves(self.forward(variables, x, key, False)[0])
            arrays = [leaf for leaf in returned if isinstance(leaf, jax.Array)]
            return arrays, self.last_layer and self.last_layer(variables, x)

        with tuning.plain():
            program = ModelGraph(evaluate, variables, x, jax.random.key(0))
        digest = hashlib.sha256(str(program.jaxpr).encode())
        with jax.core.eval_context():  # the caller may be being traced
            for constant in program.constants():
                if isinstance(constant, jax.core.Tracer):
                    continue
                holds_keys = isinstance(constant, jax.Array) and is_key(constant)
                array = jax.random.key_data(constant) if holds_keys else constant
                digest.update(np.asarray(array).tobytes())
        return digest.digest()

    def layout(self, variables: Variables, x: Inputs, depth: int = 1) -> MemberLayout:
        """The shape of the members at `depth`. Refuses a model that has none. Runs nothing."""
        layout = self._layout(variables, x, checks.whole("depth", depth))
        return layout._replace(outputs=2) if self.logits and layout.outputs == 1 else layout

    def apply(self, variables: Variables, x: Inputs, key: jax.Array) -> tuple[jax.Array, Variables]:
        """The outputs and the new variables, in training mode."""
        z, changed = self._run(variables, x, key)
        return self._outputs(z, variables, x), changed

    def evaluate(self, variables: Variables, x: Inputs) -> jax.Array:
        """The outputs, in evaluation mode."""
        return self._outputs(self._run(variables, x, None)[0], variables, x)

    def apply_with_readout(
        self, variables: Variables, x: Inputs, key: jax.Array | None
    ) -> tuple[jax.Array, Variables, Readout]:
        """The outputs, the new variables and the last layer, in training mode if there is a key."""
        layout = self._layout(variables, x)
        if not layout.has_readout:
            raise NoReadout
        if self.last_layer is None:
            traced = self._plain_trace(variables, x, key, layout.unrolled)
            z, changed, readout = traced.with_readout((_rows(x), *layout.tokens, layout.outputs))
        elif self.trusted:
            changed, readout = variables, self.last_layer(variables, x)
            z = readout.outputs()
        else:
            (z, changed), readout = self._run(variables, x, key), self.last_layer(variables, x)
        if self.logits and layout.outputs == 1:
            kernel, bias = jax.tree.map(_after_zeros, (readout.kernel, readout.bias))
            readout = Readout(readout.hidden, kernel, bias)
        return self._outputs(z, variables, x), changed, readout

    def readout(self, variables: Variables, x: Inputs) -> tuple[jax.Array, Readout]:
        """The outputs and one trial's last layer, in evaluation mode."""
        z, _, readout = self.apply_with_readout(variables, x, None)
        return z, readout

    def members(self, variables: Variables, x: Inputs, depth: int) -> tuple[jax.Array, jax.Array]:
        """The outputs, and `[member, row, *tokens, output]` for the units of any linear layer.

        With `m` units `h`, outputs `z` and `J = dz/dh`, member `j` is `m h_j J_j + (z - J h)`.
        """
        layout = self._layout(variables, x, depth)
        if layout.has_readout:
            z, (hidden, kernel, bias) = self.readout(variables, x)
            flat = Readout(hidden.reshape(-1, len(kernel)), kernel, bias)
            return z, jnp.reshape(flat.subpredictors(), (-1, *z.shape))

        def of_row(row: Inputs) -> jax.Array:
            batch = jax.tree.map(lambda array: array[None], row)
            members = self._plain_trace(variables, batch, None, layout.unrolled).members(depth)
            return members.reshape(-1, *layout.tokens, layout.outputs)

        members = jax.vmap(of_row, out_axes=1)(x)
        members = _after_zeros(members) if self.logits and layout.outputs == 1 else members
        return self.evaluate(variables, x), members

    def _layout(self, variables: Variables, x: Inputs, depth: int = 1) -> MemberLayout:
        """The layout with a single logit as one output."""
        x = jax.tree.map(lambda array: jax.ShapeDtypeStruct((2, *array.shape[1:]), array.dtype), x)
        leaves, tree = jax.tree.flatten((variables, x))
        shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)) for a in leaves)
        return _find_layout(self, tree, shapes, depth)

    def _trace(self, variables: Variables, x: Inputs, key: jax.Array | None) -> Trace:
        def forward(variables: Variables, x: Inputs, drawn: jax.Array) -> tuple[PyTree, Variables]:
            return self.forward(variables, x, drawn, key is not None)

        arguments = variables, x, jax.random.key(0) if key is None else key
        return trace(forward, arguments, self.output, self.logits, self.layer)

    def _plain_trace(
        self, variables: Variables, x: Inputs, key: jax.Array | None, unrolled: bool
    ) -> Trace:
        """A trace in which every product shows. Without jit, `lax.scan` is a Python loop."""
        with tuning.plain(), jax.disable_jit(unrolled):
            return self._trace(variables, x, key)

    def _run(
        self, variables: Variables, x: Inputs, key: jax.Array | None
    ) -> tuple[jax.Array, Variables]:
        if self.trusted and key is not None:
            return self.forward(variables, x, key, True)
        traced = self._trace(variables, x, key)
        return traced.program.run((traced.output, traced.variables))

    def _outputs(self, z: jax.Array, variables: Variables, x: Inputs) -> jax.Array:
        layout = self._layout(variables, x)
        z = z.reshape(_rows(x), *layout.tokens, layout.outputs)
        return _after_zeros(z) if self.logits and layout.outputs == 1 else z


def _rows(x: Inputs) -> int:
    return jax.tree.leaves(x)[0].shape[0]


def _after_zeros(logit: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(logit), logit], axis=-1)


@functools.lru_cache(maxsize=32)
def _find_layout(
    model: Model, tree: jax.tree_util.PyTreeDef, shapes: tuple[PyTree, ...], depth: int
) -> MemberLayout:
    variables, x = jax.tree.unflatten(tree, shapes)
    if model.edition.shapes is None and not model.trusted:  # nothing is compiled without a layout
        model.edition.digest, model.edition.shapes = model.digest(variables, x), (variables, x)
    if depth == 1 and model.last_layer is not None:
        hidden, kernel, _ = jax.eval_shape(model.last_layer, variables, x)
        if not model.trusted:
            _check_shapes(hidden.shape, kernel.shape, model._trace(variables, x, None).output.shape)
        return MemberLayout(hidden.shape[1:-1], *kernel.shape)
    try:
        return model._plain_trace(variables, x, None, False).layout(depth)
    except InsideLoop:
        return model._plain_trace(variables, x, None, True).layout(depth)._replace(unrolled=True)


def _check_shapes(hidden: tuple[int, ...], kernel: tuple[int, ...], z: tuple[int, ...]) -> None:
    if len(hidden) < 2 or len(kernel) != 2 or hidden[-1] != kernel[0]:
        raise ValueError(
            f"The readout has hidden {hidden} and kernel {kernel}, but needs "
            "(examples, ..., members) and (members, outputs). Transpose the kernel if need be."
        )
    shape = (*hidden[:-1], kernel[1])
    if shape not in (z, (*z, 1)):
        raise ValueError(
            f"For two rows the readout gives the shape {shape}, but the model returns {z}. Leave "
            "out readout=, and the last layer is found for you."
        )


def by_path(tree: PyTree) -> dict[str, PyTree]:
    """The leaves, each under its path, such as `params/Dense_0/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def is_key(leaf: jax.Array) -> bool:
    """Whether an array holds random keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def misfit(outputs: jax.Array, readout: Readout) -> jax.Array:
    """How far one trial's readout is from its outputs, where 1 is more than rounding explains."""
    hidden, kernel, _ = readout
    eps = max(jnp.finfo(jnp.result_type(a, jnp.bfloat16)).eps for a in (outputs, hidden, kernel))
    readout = jax.tree.map(lambda a: a.astype(jnp.float32), readout)
    readout = readout._replace(hidden=readout.hidden.reshape(-1, len(kernel)))
    scale = jax.tree.map(jnp.abs, readout).outputs().max()
    gap = jnp.abs(readout.outputs() - outputs.reshape(-1, kernel.shape[1])).max()
    return gap / (max(4 * float(eps), 1e-4) * scale + 1e-30)


def check_head(model: Model, variables: Variables, x: Inputs) -> None:
    """Refuse a model that has no head, or whose readout does not give its outputs on `x`."""
    has_readout = model.layout(variables, x).has_readout
    if has_readout and not model.trusted and _misfit_on(model, variables, x) > 1:
        raise ValueError(MISFIT)


@functools.partial(jax.jit, static_argnums=0)
def _misfit_on(model: Model, variables: Variables, x: Inputs) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return misfit(*model.readout(variables, x))
