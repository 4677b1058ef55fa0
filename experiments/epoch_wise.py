"""Does the test error descend twice as training goes on? It shares the runs of `model_wise`.

usage: python -m experiments.epoch_wise [--trials=N] [--widths=16,64] [--redraw]
"""

from bvdjax import plots
from experiments.model_wise import every_width, second_seed
from experiments.options import Options, command


@command
def main(options: Options) -> None:
    run = every_width(options)
    widths = list(options.widths or (16, 40, 128, 512))
    figure, (heat, errors, units) = plots.panels(1, 3)
    plots.heat_map(run, "test_error", heat, x="width", y="epoch")
    plots.curve(run, "test_error", errors, x="epoch", width=widths)
    plots.history(run, units, width=widths[-1])
    ceiling = run.tables["history"].test_error.quantile(0.7)  # the first epochs would hide the peak
    heat.collections[0].set_clim(vmax=ceiling)
    errors.set_ylim(top=ceiling)
    options.save(figure, "epoch_wise", run)
    print(second_seed(options))


if __name__ == "__main__":
    main()
