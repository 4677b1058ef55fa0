"""A user's own Bregman loss, derived from its potential."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.estimators.arithmetic import Slabs
from bvdjax.estimators.losses import Divergence, Loss

NEWTON_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Bregman(Loss):
    """The loss `A(z) - y.z + A*(y)`, whose best prediction `z` has `grad A(z) = y`.

    Args:
        potential: The convex function `A`, from one prediction `[output]` in natural coordinates
            to a scalar. `z @ z / 2` gives half the squared error, `logsumexp` the cross-entropy
            (on one-hot targets) and `exp(z).sum()` the Poisson loss. The conjugate `A*` is found
            numerically. A target that `grad A` cannot approach gives NaN.

    Example:
        >>> import bvdjax
        >>> half_squared_error = bvdjax.Bregman(lambda z: z @ z / 2)
        >>> result = bvdjax.decompose([[[1.0], [3.0]], [[3.0], [5.0]]], [0.0], half_squared_error)
        >>> round(result.risk, 9)
        5.0
    """

    name = "bregman"
    potential: Callable[[jax.Array], jax.Array]

    def _value(self, z: jax.Array) -> jax.Array:
        return jnp.sum(self.potential(z))

    def _divergence(self, y: jax.Array, best: jax.Array) -> Divergence:
        """The divergence from the prediction `best`, at which the potential's gradient is `y`."""
        value = jnp.vectorize(self._value, signature="(c)->()")
        floor = value(jnp.moveaxis(best, 0, -1))

        def divergence(parts: Slabs) -> jax.Array:
            z = jnp.concatenate(parts)
            return value(jnp.moveaxis(z, 0, -1)) - floor - (y * (z - best)).sum(0)

        return divergence

    def error_from(self, y: jax.Array) -> Divergence:
        def error(z: Slabs) -> jax.Array:
            best = self.link(y, near=jnp.concatenate(z)[:, :1])
            return self._divergence(y, best)(z)

        return error

    def divergence_from(self, centre: jax.Array) -> Divergence:
        slope = jnp.apply_along_axis(jax.grad(self._value), 0, centre)
        return self._divergence(slope, centre)

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        y, near = (jnp.moveaxis(lax.stop_gradient(a), 0, -1) for a in (y, near))
        solve = jnp.vectorize(self._solve, signature="(c),(c)->(c)")
        return jnp.moveaxis(solve(y.astype(near.dtype), near), -1, 0)

    def _solve(self, y: jax.Array, start: jax.Array) -> jax.Array:
        """Minimise `A(z) - y.z` by Newton's method, with a line search that stays in A's domain."""
        eps = jnp.finfo(start.dtype).eps
        lengths = 4.0 ** -jnp.arange(30, dtype=start.dtype)

        def objective(z: jax.Array) -> jax.Array:
            return self._value(z) - (y * z).sum()

        def miss(z: jax.Array) -> jax.Array:
            return jnp.abs(jax.grad(objective)(z)).max() / (1 + jnp.abs(y).max())

        def step(state: tuple[int, jax.Array]) -> tuple[int, jax.Array]:
            count, z = state
            damped = jax.hessian(objective)(z) + eps**0.75 * jnp.eye(len(z), dtype=z.dtype)
            tries = z - lengths[:, None] * jnp.linalg.solve(damped, jax.grad(objective)(z))
            tries = jnp.concatenate([tries, z[None]])
            values = jnp.nan_to_num(jax.vmap(objective)(tries), nan=jnp.inf)
            # Take the longest step among those that rounding cannot tell from the best.
            as_good = values <= values.min() + 8 * eps * jnp.abs(values.min())
            return count + 1, tries[lax.argmax(as_good.astype(jnp.int32), 0, jnp.int32)]

        _, z = lax.while_loop(
            lambda state: (state[0] < NEWTON_STEPS) & (miss(state[1]) > 8 * eps), step, (0, start)
        )
        return jnp.where(miss(z) < eps**0.4, z, jnp.nan)
