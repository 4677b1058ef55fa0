"""Squared error from a `Readout`, by inner products between its rows of weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import Tables, with_next
from bvdjax.estimators.potentials import LastLayer


class InnerProducts(NamedTuple):
    """Over outputs, between trials `t` and `s`. The first two have a leading axis of members."""

    kernels: jax.Array  # kernel[t] . kernel[s]
    mixed: jax.Array  # kernel[t] . bias[s]
    biases: jax.Array  # bias[t] . bias[s]


def inner_products(layer: LastLayer) -> InnerProducts:
    return InnerProducts(
        jnp.einsum("tmc,smc->mts", layer.kernel, layer.kernel),
        jnp.einsum("tmc,sc->mts", layer.kernel, layer.bias),
        layer.bias @ layer.bias.T,
    )


class SquaredShortcut:
    """The `Shortcut` for the potential `z . z`."""

    least_share = 1e-5

    def __init__(
        self, hidden: jax.Array, layer: LastLayer, products: InnerProducts, loss: Loss
    ) -> None:
        self.biases, self.arithmetic = products.biases, loss.arithmetic
        self.parts = hidden, products.kernels, products.mixed
        self.potentials = jax.vmap(lambda part: self._inner(part, 0))(self.parts)
        self.values = hidden[0].size

    def potential(self, z: jax.Array) -> jax.Array:
        return self.arithmetic.sum(z * z)

    def slope(self, z: jax.Array) -> jax.Array:
        return 2 * z

    target_slope = slope

    def _inner(self, part: tuple[jax.Array, ...], ahead: int) -> jax.Array:
        """The product of a member's prediction in each trial `t` with that in `t + ahead`."""
        hidden, kernels, mixed = part
        t = jnp.arange(len(hidden))
        s, other = jnp.roll(t, -ahead), jnp.roll(hidden, -ahead, 0)
        return (
            hidden * (other * kernels[t, s, None] + mixed[t, s, None])
            + other * mixed[s, t, None]
            + self.biases[t, s, None]
        )

    def variances(self, part: tuple[jax.Array, ...], pairs: bool) -> Tables:
        hidden, kernels, mixed = part
        squares = self._inner(part, 0)
        with_centroid = (
            hidden * (kernels @ hidden + mixed.sum(1, keepdims=True))
            + mixed.T @ hidden
            + self.biases.sum(1, keepdims=True)
        ) / len(hidden)
        centroid_square = self.arithmetic.sum(with_centroid) / len(hidden)
        tables = {"variance": squares - 2 * with_centroid + centroid_square}
        if pairs:
            tables["neighbours"] = (with_next(squares) - self._inner(part, 1)) / 2
        return tables
