"""The last dense layer of a network, which stands for the paper's whole results tensor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bvdjax.types import Array, ArrayLike


class Readout(NamedTuple):
    """The input and weights of a network's last dense layer, in every trial.

    Member `i` predicts `members * hidden[t, n, i] * kernel[t, i] + bias[t]`, so the members' mean
    is the network's output. The estimators stream those predictions and never store them.

    Attributes:
        hidden: `[trial, example, member]`, with the parameterization's beta folded in.
        kernel: `[trial, member, output]`.
        bias: `[trial, output]`, shared by all members, or `None`. Under `cross_entropy`, `-inf`
            masks a class.

    Example:
        >>> import bvdjax, numpy as np
        >>> readout = bvdjax.Readout(np.array([[[1.0, 2.0]]]), np.array([[[1.0], [3.0]]]))
        >>> readout.subpredictors().ravel().tolist(), readout.outputs().item()
        ([2.0, 12.0], 7.0)
    """

    hidden: ArrayLike
    kernel: ArrayLike
    bias: ArrayLike = None

    def outputs(self) -> jax.Array:
        """The network's own outputs, `[trial, example, output]`."""
        outputs = jnp.matmul(self.hidden, self.kernel, precision="highest")
        return outputs if self.bias is None else outputs + self.bias[..., None, :]

    def subpredictors(self) -> Array:
        """The results tensor, `[trial, member, example, output]`. Mind its size."""
        members = self.hidden.shape[-1]
        z = members * self.hidden.swapaxes(-1, -2)[..., None] * self.kernel[..., None, :]
        return z if self.bias is None else z + self.bias[..., None, None, :]
