"""Does the picture hold for a small transformer? Every two rows of a digit are a token.

usage: python -m experiments.transformer [--trials=N] [--widths=8,32] [--redraw]
"""

import flax.linen as nn
import jax
import optax

from experiments.conventions import conventions
from experiments.hypotheses import NOISY, SEEDS, overview
from experiments.options import Options, command


class Transformer(nn.Module):
    """One pre-norm block. The members are the channels of the pooled residual stream."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        h = nn.Dense(self.width)(images.reshape(len(images), 4, -1))
        h += self.param("positions", nn.initializers.normal(0.5), h.shape[1:])
        h += nn.MultiHeadAttention(num_heads=1)(nn.LayerNorm()(h))
        h += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(h))))
        return nn.Dense(10)(nn.LayerNorm()(h).mean(1))


@command
def main(options: Options) -> None:
    run = options.run(
        "transformer",
        NOISY.replace(widths=(4, 8, 16, 32, 48), epochs=100, batch_size=100),
        over=SEEDS,
        model=Transformer,
        optimizer=optax.adam(0.005),
        measure=conventions,
    )
    options.save(overview(run), "transformer", run)


if __name__ == "__main__":
    main()
