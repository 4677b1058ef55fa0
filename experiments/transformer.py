"""Does the picture hold for a small transformer? Each row of a digit is a token.

usage: python -m experiments.transformer [--trials=N] [--widths=8,32] [--redraw]
"""

import flax.linen as nn
import jax
import optax

import bvdjax
from bvdjax import plots
from bvdjax.cli import flags
from experiments.options import Options


class Transformer(nn.Module):
    """One pre-norm block. The members are the channels of the pooled residual stream."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        h = nn.Dense(self.width)(images[..., 0])
        h += self.param("positions", nn.initializers.normal(0.5), h.shape[1:])
        h += nn.MultiHeadAttention(num_heads=2)(nn.LayerNorm()(h))
        h += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(h))))
        return nn.Dense(10)(nn.LayerNorm()(h).mean(1))


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    options = Options(**flags.parse(argv, __doc__, Options))
    recipe = bvdjax.preset(
        "digits", trials=6, widths=(4, 8, 16, 32, 64), epochs=150, batch_size=100
    )
    run = options.run("transformer", recipe, model=Transformer, optimizer=optax.adam(0.005))
    figure, axes = plots.panels(1, 3)
    for view, ax in zip((plots.bias_variance, plots.bias_variance_diversity, plots.residual), axes):
        view(run, ax)
    options.save(figure, "transformer", run)


if __name__ == "__main__":
    main()
