"""Cross-entropy from a `Readout`, given each member's log-sum-exp from `curves.py`."""

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.estimators.losses import CrossEntropy
from bvdjax.estimators.margins import Tables, with_next
from bvdjax.estimators.potentials import LastLayer


class SoftmaxShortcut:
    """The `Shortcut` for the potential `logsumexp(z)`.

    A centroid depends on several activations, so it has no table. It is formed in full, which is
    one trial's share of the direct work.
    """

    least_share = 1e-4

    def __init__(
        self, hidden: jax.Array, layer: LastLayer, potentials: jax.Array, loss: CrossEntropy
    ) -> None:
        self.layer, self.potentials, self.loss = layer, potentials, loss
        self.parts = jnp.arange(len(hidden)), hidden, potentials
        self.classes = layer.bias.shape[1]
        self.values = self.classes * hidden.shape[2]

    def potential(self, z: jax.Array) -> jax.Array:
        top, rest = self.loss.arithmetic.log_sum_exp([z])
        return top + rest

    def slope(self, z: jax.Array) -> jax.Array:
        return self.loss.softmax(z)[0]

    def target_slope(self, y: jax.Array) -> jax.Array:
        return self.loss.probabilities(y, self.classes, self.potentials.dtype)

    def variances(self, part: tuple[jax.Array, ...], pairs: bool) -> Tables:
        member, hidden, potentials = part
        arithmetic, bias, trials = self.loss.arithmetic, self.layer.bias, len(hidden)
        kernel = arithmetic.stored(self.layer.kernel[:, member])
        centroid = kernel.T @ (hidden / trials) + bias.mean(0)[:, None]
        top, exponentials = arithmetic.exponentials(centroid)
        # One product sums the exponentials, alone and against each trial's weights.
        rows = jnp.concatenate([kernel, bias, jnp.ones_like(bias[:1])])
        of_kernel, of_bias, total = jnp.split(
            rows @ arithmetic.stored(exponentials), [trials, 2 * trials]
        )
        expected = (hidden * of_kernel + of_bias) / total  # each trial's logits, under the centroid
        linear = expected - expected.mean(0)
        tables = {"variance": potentials - (top + jnp.log(total)) - linear}
        if pairs and trials == 2:  # whose midpoint is the centroid
            tables["neighbours"] = with_next(tables["variance"])
        elif pairs:
            tables["neighbours"] = with_next(potentials) - self._of_midpoints(kernel, hidden)
        return tables

    def _of_midpoints(self, kernel: jax.Array, hidden: jax.Array) -> jax.Array:
        """The potential midway between each trial and the next, `[trial, example]`."""
        arithmetic = self.loss.arithmetic

        def one_midpoint(factors: tuple[jax.Array, ...]) -> jax.Array:
            a, h, next_a, next_h, bias = factors
            z = a[:, None] * (h / 2) + next_a[:, None] * (next_h / 2) + bias[:, None]
            top, exponentials = arithmetic.exponentials(z)
            return top + jnp.log(arithmetic.sum(exponentials))

        following = jnp.roll(kernel, -1, 0), jnp.roll(hidden, -1, 0)
        return lax.map(one_midpoint, (kernel, hidden, *following, with_next(self.layer.bias)))
