"""What happens to the terms from feature learning to lazy training? Clean digits.

usage: python -m experiments.lazy [--trials=N] [--widths=64] [--redraw]
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import bvdjax
from experiments.conventions import conventions
from experiments.hypotheses import CLEAN, SEEDS, overview
from experiments.options import Options, command

SCALES = {"scale": [1, 10, 100, 1000]}


class Net(nn.Module):
    """A mean-field network times `scale`, at a rate divided by its square (Chizat et al., 2019).

    That rate is folded into the size of the weights, so one `learning_rate` serves every scale.
    Each unit starts with a twin that cancels it, so the first outputs are zero.
    """

    width: int
    scale: float
    outputs: int = 10

    def twins(self, key: jax.Array, size: int, sign: int) -> jax.Array:
        half = self.scale / self.width**0.5 * jax.random.normal(key, (self.width // 2, size))
        return jnp.concatenate([half, sign * half])

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        hidden = nn.relu(x @ self.param("units", self.twins, x.shape[1], 1).T)
        return hidden @ self.param("output", self.twins, self.outputs, -1) / self.scale


def twins_merged(trials: bvdjax.Trials, data: bvdjax.Dataset) -> dict[str, float]:
    """The diversity when a unit and its twin count as one member, and how far the weights moved."""
    units, twins = np.split(trials.variables["params"]["units"], 2, axis=1)
    result = trials.decompose(data.x_test, data.y_test, groups=np.tile(range(units.shape[1]), 2))
    return conventions(trials, data) | {
        "merged_diversity": result.diversity,
        "merged_diversity_se": result.standard_error.diversity,
        "twins_apart": np.linalg.norm(units - twins) / np.linalg.norm(units + twins),
    }


@command
def main(options: Options) -> None:
    recipe = CLEAN.replace(widths=(64,))
    run = options.run("lazy", recipe, over=SCALES | SEEDS, model=Net, measure=twins_merged)
    diversities = ["diversity", "centred_diversity", "merged_diversity"]
    columns = "risk", "twins_apart", "variance", "test_error", diversities, "matched_variance"
    options.save(overview(run, columns), "lazy", run)


if __name__ == "__main__":
    main()
