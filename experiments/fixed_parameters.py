"""Does width help at a fixed number of weights? A fixed random mask, after Golubeva et al. (2021).

usage: python -m experiments.fixed_parameters [--trials=N] [--widths=8,32] [--redraw]
"""

import flax.linen as nn
import jax
import optax

from experiments.conventions import conventions
from experiments.hypotheses import CLEAN, SEEDS, overview
from experiments.options import Options, command

NARROWEST = 8


class Net(nn.Module):
    """One hidden layer. If `masked`, each layer keeps as many weights as it has at `NARROWEST`."""

    width: int
    masked: bool

    def layer(self, name: str, x: jax.Array, outputs: int) -> jax.Array:
        inputs, share = x.shape[1], min(1, NARROWEST / self.width) if self.masked else 1
        size, draw = inputs * outputs, nn.initializers.normal((inputs * share) ** -0.5)

        def draw_mask() -> jax.Array:
            ranks = jax.random.permutation(self.make_rng("params"), size).reshape(inputs, outputs)
            return (ranks < round(share * size)).astype(x.dtype)

        mask = self.variable("masks", f"{name}_mask", draw_mask).value
        return x @ (mask * self.param(name, draw, mask.shape))

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.relu(self.layer("units", x.reshape(len(x), -1), self.width))
        return self.layer("output", hidden, 10)


@command
def main(options: Options) -> None:
    run = options.run(
        "fixed_parameters",
        CLEAN.replace(widths=(NARROWEST, 16, 32, 64)),
        over={"masked": [False, True]} | SEEDS,
        model=Net,
        optimizer=optax.adam(0.01),
        measure=conventions,
    )
    options.save(overview(run, by=["masked", "seed"]), "fixed_parameters", run)


if __name__ == "__main__":
    main()
