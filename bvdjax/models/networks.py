"""The paper's networks (equation 5, appendix B.2) under the parameterizations of Table 1."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bvdjax import checks, devices
from bvdjax.estimators.readout import Readout
from bvdjax.models import PARAMETERIZATIONS
from bvdjax.models.convolution import convolve, patches
from bvdjax.models.pooling import pooled_relu


class Network(nn.Module, kw_only=True):
    """ReLU layers and a last dense layer, with no bias terms.

    Attributes:
        width: The number of last hidden units, which are the members.
        outputs: The number of classes or target columns.
        parameterization: `"standard"`, `"mean_field"` or `"maximal_update"`. Table 1 defines the
            mean field for one hidden layer, so earlier layers act as its feature map: they start,
            and learn, as under the standard parameterization.
        dtype: The dtype of the operands of matrix products. Weights and sums stay in float32.
    """

    width: int
    outputs: int
    parameterization: str = "standard"
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        checks.one_of("parameterization", self.parameterization, PARAMETERIZATIONS)
        super().__post_init__()

    @property
    def rate_scale(self) -> float:
        """What the paper's learning rate is multiplied by."""
        return self.width if self.parameterization == "mean_field" else 1

    def features(self, x: jax.Array) -> jax.Array:
        """The last hidden layer as `[member, example]`, which lets trials share one product."""
        raise NotImplementedError

    def weights(self, name: str, fan_in: int, fan_out: int, first: bool = False) -> jax.Array:
        """A layer's float32 weights, times any fixed factor that its parameterization gives it."""
        inner = self.parameterization == "mean_field" and name not in ("units", "output")
        factor = 1 / math.sqrt(self.width) if inner else 1  # undoes rate_scale
        if self.parameterization == "maximal_update" and first:
            factor = math.sqrt(fan_in)  # alpha

        def draw(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
            if self.parameterization == "standard" or inner:
                bound = math.sqrt(6 / fan_in) / factor
                return jax.random.uniform(key, shape, jnp.float32, -bound, bound)
            variance = 1 if self.parameterization == "mean_field" else 1 / fan_in
            return math.sqrt(variance) * jax.random.normal(key, shape, jnp.float32)

        return self.param(name, draw, (fan_in, fan_out)) * factor

    @nn.compact
    def _last_layer(self, x: jax.Array) -> tuple[jax.Array, jax.Array, float]:
        hidden = self.features(x.astype(self.dtype))
        kernel = self.weights("output", self.width, self.outputs).astype(hidden.dtype)
        power = {"standard": 0, "mean_field": 1, "maximal_update": 0.5}[self.parameterization]
        return hidden, kernel, self.width**-power

    def __call__(self, x: jax.Array) -> jax.Array:
        """The outputs, `[example, output]`: values, logits or log-rates."""
        hidden, kernel, beta = self._last_layer(x)
        if self.outputs == 1 and devices.on_cpu():  # where a matrix times a vector is slow
            return beta * (kernel.astype(jnp.float32) * hidden).sum(0)[:, None]
        return beta * _product("mc,mn->cn", kernel, hidden, jnp.float32).T

    def readout(self, x: jax.Array) -> Readout:
        """One trial's `Readout`, without the trial axis."""
        hidden, kernel, beta = self._last_layer(x)
        return Readout(beta * hidden.T.astype(jnp.float32), kernel.astype(jnp.float32))

    def subpredictors(self, x: jax.Array) -> jax.Array:
        """`[member, example, output]` (Table 2). Their mean over members is the output."""
        return self.readout(x).subpredictors()


class MLP(Network, kw_only=True):
    """Dense layers on the flattened input.

    Attributes:
        inner: The widths of any hidden layers before the last one.
        input_bias: Append a constant 1 to the input, which gives the first layer a bias.
    """

    inner: tuple[int, ...] = ()
    input_bias: bool = False

    def features(self, x: jax.Array) -> jax.Array:
        h, axes = x.reshape(len(x), -1), "nd"
        h = jnp.pad(h, [(0, 0), (0, int(self.input_bias))], constant_values=1)
        names = [*(f"inner_{i}" for i in range(len(self.inner))), "units"]
        for name, width in zip(names, (*self.inner, self.width)):
            w = self.weights(name, h.shape[axes.index("d")], width, first=name == names[0])
            w = w.astype(self.dtype)
            if devices.on_cpu() and width >= 64:  # long enough to be the innermost axis
                h = nn.relu(_product(f"{axes},dm->nm", h, w, self.dtype)).T
            else:
                h = nn.relu(_product(f"dm,{axes}->mn", w, h, self.dtype))
            axes = "dn"
        return h


class CNN(Network, kw_only=True):
    """3 x 3 convolutions with 16 and `width` filters, then a global average pool.

    Attributes:
        pooled: Pad both convolutions, and put a 2 x 2 max-pool between them.
    """

    pooled: bool = False

    def features(self, x: jax.Array) -> jax.Array:
        if x.ndim != 4 or min(x.shape[1:3]) < 5:
            raise ValueError(
                "The CNN takes images (height, width, channels) of at least 5 x 5, but each "
                f"example has shape {x.shape[1:]}. Use the MLP."
            )
        border = [(0, 0), *[(int(self.pooled),) * 2] * 2, (0, 0)]
        first = self.weights("inner_0", 9 * x.shape[3], 16, first=True)
        h = nn.relu(convolve(jnp.pad(x, border), first))
        if self.pooled:
            n, rows, columns = len(h), h.shape[1] // 2, h.shape[2] // 2
            h = h[:, : 2 * rows, : 2 * columns].reshape(n, rows, 2, columns, 2, 16).max((2, 4))
        windows = patches(jnp.pad(h, border)).reshape(len(h), -1, 144)
        return pooled_relu(windows, self.weights("units", 144, self.width)).T


def _product(spec: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    # Accelerators round float32 operands unless told not to. bfloat16 ones are taken as they are.
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)
