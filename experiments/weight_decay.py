"""Does tuned weight decay remove the peak? The runs without decay are those of `model_wise`.

usage: python -m experiments.weight_decay [--trials=N] [--widths=16,64] [--redraw]
"""

import pandas as pd

from bvdjax import plots
from experiments import model_wise
from experiments.conventions import conventions
from experiments.options import Options, command

DECAYS = (0.001, 0.003, 0.01)


@command
def main(options: Options) -> None:
    plain = model_wise.every_width(options)
    recipe = model_wise.RECIPE.replace(widths=(8, 16, 24, 40, 64, 128, 256))
    run = options.run("weight_decay", recipe, over={"weight_decay": DECAYS}, name="With decay")
    key_points = recipe.replace(seed=1, widths=(16, 40, 128), weight_decay=DECAYS[-1])
    second_seed = options.run("weight_decay_seed_1", key_points, measure=conventions)

    table = pd.concat([plain.to_pandas().assign(weight_decay=0.0), run.to_pandas()])
    table = table[table.width.isin(run.to_pandas().width)]
    figure, axes = plots.panels(1, 3)
    for column, ax in zip(("test_error", "variance", "diversity"), axes):
        plots.curve(table, column, ax, x="width", by="weight_decay", log=ax is not axes[0])
    options.save(figure, "weight_decay", plain, run)
    print(second_seed)


if __name__ == "__main__":
    main()
