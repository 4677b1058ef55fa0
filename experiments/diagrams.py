"""The paper's two figures that are diagrams, not measurements."""

from itertools import pairwise, product

from bvdjax import plots
from experiments.options import Options


def ensemble(options: Options) -> None:
    """Figure 2: one hidden layer as an ensemble."""
    hidden = [rf"$q_{i} = w_{i}\,h_{i}(x)$" for i in "12m"]
    inputs, combiner = ["$x_1$", "$x_d$"], ["mean of\nthe $q_i$"]
    _flow(options, "figure_2", {"input": inputs, "subpredictors": hidden, "combiner": combiner})


def procedure(options: Options) -> None:
    """Figure 4: how the terms are estimated."""
    trials = [f"subset {k},\nnetwork {k}" for k in "12t"]
    columns = {
        "data": ["training\nset"],
        "trials": trials,
        "test set": ["bias\nvariance\ndiversity"],
    }
    _flow(options, "figure_4", columns)


def _flow(options: Options, name: str, columns: dict[str, list[str]]) -> None:
    figure, (ax,) = plots.panels()
    box, layers = {"boxstyle": "round,pad=0.5", "facecolor": "white"}, []
    for x, (title, labels) in enumerate(columns.items()):
        layers.append([(x, (len(labels) - 1) / 2 - i) for i in range(len(labels))])
        ax.text(x, 1.6, title, ha="center", color="0.35")
        for point, label in zip(layers[-1], labels):
            ax.text(*point, label, ha="center", va="center", bbox=box)
    for left, right in pairwise(layers):
        for edge in product(left, right):
            ax.plot(*zip(*edge), color="0.6", linewidth=1)
    ax.set(xlim=(-0.4, 2.4), ylim=(-1.4, 1.9))
    ax.set_axis_off()
    options.save(figure, name)
