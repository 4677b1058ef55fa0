"""Does dropout raise diversity? One hidden layer on digits with corrupt labels.

usage: python -m experiments.dropout [--trials=N] [--widths=16,64] [--redraw]
"""

import flax.linen as nn
import jax
import optax

from experiments.conventions import conventions
from experiments.hypotheses import NOISY, SEEDS, overview
from experiments.options import Options, command

RATES = {"dropout": [0.0, 0.2, 0.5]}


class Net(nn.Module):
    width: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        hidden = nn.relu(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(self.dropout, deterministic=not train)(hidden))


@command
def main(options: Options) -> None:
    run = options.run(
        "dropout",
        NOISY.replace(widths=(16, 64, 128)),
        over=RATES | SEEDS,
        model=Net,
        optimizer=optax.adam(0.01),
        measure=conventions,
    )
    options.save(overview(run, seed=0), "dropout", run)


if __name__ == "__main__":
    main()
