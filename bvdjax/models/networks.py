"""The paper's networks (equation 5, appendix B.2) under the parameterizations of Table 1."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bvdjax import checks
from bvdjax.estimators.readout import Readout
from bvdjax.models import PARAMETERIZATIONS, dense, tuning
from bvdjax.models.convolution import convolve
from bvdjax.models.pooling import pooled_convolution

FIRST_FILTERS = 16  # of the CNN
WIDE = 16  # units, from which `dense.single_output` is the faster way


class Network(nn.Module, kw_only=True):
    """ReLU layers and a last dense layer, with no bias terms. `MLP` and `CNN` describe the fields.

    A subclass defines `features`.
    """

    width: int
    outputs: int
    parameterization: str = "standard"
    dtype: DTypeLike = jnp.float32
    output_scale: float = 1
    output_offsets: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        checks.whole("width", self.width)
        checks.whole("outputs", self.outputs)
        checks.one_of("parameterization", self.parameterization, PARAMETERIZATIONS)
        super().__post_init__()

    @property
    def rate_scale(self) -> float:
        """What the paper's learning rate is multiplied by."""
        return (self.width if self.parameterization == "mean_field" else 1) / self.output_scale**2

    @property
    def beta(self) -> float:
        """What the last layer's sum over units is multiplied by."""
        power = {"standard": 0, "mean_field": 1, "maximal_update": 0.5}[self.parameterization]
        return self.output_scale * self.width**-power

    def _shifted(self, z: jax.Array) -> jax.Array:
        return z + jnp.array(self.output_offsets, z.dtype) if self.output_offsets else z

    def features(self, x: jax.Array) -> jax.Array:
        """The last hidden layer, `[example, member]`."""
        raise NotImplementedError

    def weights(self, name: str, fan_in: int, fan_out: int, first: bool = False) -> jax.Array:
        """A layer's float32 weights, times any fixed factor that its parameterization gives it."""
        # Table 1 defines the mean field for one hidden layer. Earlier ones are its feature map.
        feature_map = self.parameterization == "mean_field" and name not in ("units", "output")
        factor = 1 / math.sqrt(self.width) if feature_map else 1  # undoes rate_scale
        if self.parameterization == "maximal_update" and first:
            factor = math.sqrt(fan_in)  # alpha

        def draw(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
            if self.parameterization == "standard" or feature_map:
                bound = math.sqrt(6 / fan_in) / factor
                return jax.random.uniform(key, shape, jnp.float32, -bound, bound)
            variance = 1 if self.parameterization == "mean_field" else 1 / fan_in
            return math.sqrt(variance) * jax.random.normal(key, shape, jnp.float32)

        return self.param(name, draw, (fan_in, fan_out)) * factor

    @nn.compact
    def _last_layer(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = self.features(x.astype(self.dtype))
        return hidden, self.weights("output", self.width, self.outputs).astype(hidden.dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The outputs, `[example, output]`: values, logits or log-rates."""
        return self._shifted(self.beta * dense.output_layer(*self._last_layer(x)))

    def plain(self, x: jax.Array) -> jax.Array:
        """The same outputs, from one ordinary product or convolution for each layer."""
        with tuning.plain():
            return self(x)

    def readout(self, x: jax.Array) -> Readout:
        """One trial's `Readout`, without the trial axis."""
        hidden, kernel = self._last_layer(x)
        bias = jnp.array(self.output_offsets, jnp.float32) if self.output_offsets else None
        return Readout(self.beta * hidden.astype(jnp.float32), kernel.astype(jnp.float32), bias)

    def subpredictors(self, x: jax.Array) -> jax.Array:
        """`[member, example, output]` (Table 2). Their mean over members is the output."""
        return jnp.asarray(self.readout(x).subpredictors())


class MLP(Network, kw_only=True):
    """The paper's dense ReLU network, as a Flax Linen module. It has no bias terms.

    It flattens `x[example, ...]`, and returns `[example, outputs]`.

    Args:
        width: The number of last hidden units, which are the members.
        outputs: The number of classes or target columns.
        parameterization: `"standard"`, `"mean_field"` or `"maximal_update"` (Table 1). Under the
            mean field, layers before the last hidden one start and learn as under the standard.
        dtype: Of the operands of matrix products. Weights and sums stay in float32.
        output_scale: A fixed factor on the outputs, which the default SGD makes up for. With the
            offsets, it trains on raw targets as it would on standardised ones.
        output_offsets: A fixed number to add to each output.
        inner: The widths of any hidden layers before the last one.
        input_bias: Append a constant 1 to the input, which gives the first layer a bias.

    Example:
        >>> import bvdjax, jax, numpy as np
        >>> network, x = bvdjax.MLP(width=8, outputs=3), np.ones((5, 4), np.float32)
        >>> variables = network.init(jax.random.key(0), x)
        >>> network.apply(variables, x, method="subpredictors").shape
        (8, 5, 3)
    """

    inner: tuple[int, ...] = ()
    input_bias: bool = False

    def _last_hidden_layer(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its inputs `[example, d]` and its weights `[d, member]`."""
        h = x.reshape(len(x), -1)
        h = jnp.pad(h, [(0, 0), (0, int(self.input_bias))], constant_values=1)
        for i, width in enumerate(self.inner):
            weights = self.weights(f"inner_{i}", h.shape[1], width, first=i == 0)
            h = dense.relu_layer(h, weights.astype(self.dtype), first=i == 0)
        weights = self.weights("units", h.shape[1], self.width, first=not self.inner)
        return h, weights.astype(self.dtype)

    def features(self, x: jax.Array) -> jax.Array:
        return dense.relu_layer(*self._last_hidden_layer(x), first=not self.inner)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """The outputs, `[example, output]`: values, logits or log-rates."""
        if self.outputs > 1 or self.width < WIDE or not tuning.enabled():
            return super().__call__(x)
        inputs, weights = self._last_hidden_layer(x.astype(self.dtype))
        kernel = self.weights("output", self.width, 1)[:, 0].astype(self.dtype)
        return self._shifted(self.beta * dense.single_output(inputs, weights, kernel)[:, None])


class CNN(Network, kw_only=True):
    """The paper's convolutional ReLU network, as a Flax Linen module. It has no bias terms.

    Two 3 x 3 convolutions, with 16 and `width` filters, lead to a global average pool and a dense
    layer. It takes `x[example, height, width, channel]`, and returns `[example, outputs]`.

    Args:
        width: The number of second filters, which are the members.
        outputs: The number of classes or target columns.
        parameterization: `"standard"`, `"mean_field"` or `"maximal_update"`, as for `MLP`.
        dtype: Of the operands of matrix products. Weights and sums stay in float32. With
            bfloat16, a Hopper GPU runs the second convolution and the pool as one kernel.
        output_scale: As for `MLP`.
        output_offsets: As for `MLP`.
        pooled: Pad both convolutions, and put a 2 x 2 max-pool between them.

    Example:
        >>> import bvdjax, jax, numpy as np
        >>> network, x = bvdjax.CNN(width=8, outputs=3), np.ones((5, 6, 6, 1), np.float32)
        >>> jax.jit(network.init_with_output)(jax.random.key(0), x)[0].shape
        (5, 3)
    """

    pooled: bool = False

    def features(self, x: jax.Array) -> jax.Array:
        if x.ndim != 4 or min(x.shape[1:3]) < 5:
            raise ValueError(
                "The CNN takes images (height, width, channels) of at least 5 x 5, but each "
                f"example has shape {x.shape[1:]}. Use the MLP."
            )
        margin = (1, 1) if self.pooled else (0, 0)
        border = [(0, 0), margin, margin, (0, 0)]
        first = self.weights("inner_0", 9 * x.shape[3], FIRST_FILTERS, first=True)
        h = nn.relu(convolve(jnp.pad(x, border), first))
        if self.pooled:
            rows, columns = h.shape[1] // 2, h.shape[2] // 2
            h = h[:, : 2 * rows, : 2 * columns].reshape(len(h), rows, 2, columns, 2, -1).max((2, 4))
        second = self.weights("units", 9 * FIRST_FILTERS, self.width)
        return pooled_convolution(jnp.pad(h, border), second)
