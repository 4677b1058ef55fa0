"""Does dropout raise diversity? One hidden layer on digits with corrupt labels.

usage: python -m experiments.dropout [--trials=N] [--widths=16,64] [--redraw]
"""

import functools

import flax.linen as nn
import jax
import optax

import bvdjax
from bvdjax import plots
from bvdjax.cli import flags
from experiments.options import Options

RATES = (0.0, 0.2, 0.5)


class Net(nn.Module):
    width: int
    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        hidden = nn.relu(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(self.rate, deterministic=not train)(hidden))


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    options = Options(**flags.parse(argv, __doc__, Options))
    recipe = bvdjax.preset("digits", trials=10, widths=(16, 64, 256), epochs=400)
    runs = [
        options.run(
            f"dropout_{rate}",
            recipe,
            model=functools.partial(Net, rate=rate),
            optimizer=optax.adam(0.01),
        )
        for rate in RATES
    ]
    figure, axes = plots.panels(1, 3)
    for term, ax in zip(("diversity", "variance", "risk"), axes):
        plots.curve(runs, term, ax, label=[f"rate {rate}" for rate in RATES]).set_ylim(bottom=0)
    options.save(figure, "dropout", *runs)


if __name__ == "__main__":
    main()
