"""The curves on one `Axes`. They are remembered, so that later calls are told from earlier ones."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from bvdjax.plots import legend, scales, style
from bvdjax.plots.legend import Curve
from bvdjax.plots.series import same_series, title_and_labels
from bvdjax.plots.sources import Source, as_text, is_numeric

MOST_MARKERS = 25  # on one line
LEGEND_ROW = 12.5  # points

# A logarithmic axis ignores values below this share of the risk. Early in training the variance
# starts from nothing, and elsewhere only rounding error is so small.
NEGLIGIBLE_IN_HISTORY, NEGLIGIBLE = 1e-3, 1e-9


@dataclasses.dataclass
class Panel:
    """What has been drawn on an `Axes`.

    Attributes:
        x: The column on the x axis.
        categories: If that column holds no numbers, the names at 0, 1, 2 and so on.
        twin: A second y axis, if one was asked for.
    """

    ax: Axes
    x: str = ""
    series: list[Source] = dataclasses.field(default_factory=list)
    curves: list[Curve] = dataclasses.field(default_factory=list)
    categories: list[str] = dataclasses.field(default_factory=list)
    twin: Axes | None = None

    @classmethod
    def on(cls, ax: Axes | None) -> "Panel":
        """The panel that earlier calls left on `ax`, unless it was cleared since; or a new one."""
        ax = style.axes(ax)
        panel = vars(ax).get("_bvdjax_panel")
        if panel is None or not any(curve.line in ax.lines for curve in panel.curves):
            panel = vars(ax)["_bvdjax_panel"] = cls(ax)
        return panel

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(curve.column for curve in self.curves))

    def set_x(self, x: str, series: Sequence[Source]) -> None:
        """Put this column on the x axis, and make room for any names that it holds."""
        self.x = x
        if not self.categories and all(is_numeric(one.table[x]) for one in series):
            return
        if self.curves and not self.categories:
            raise ValueError(
                f"This Axes has numbers along x, but {x} holds names here. Pass all the runs in "
                "one call."
            )
        names = [name for one in series for name in one.values(x)]
        self.categories = list(dict.fromkeys([*self.categories, *names]))

    def points(self, series: Source, column: str) -> tuple[np.ndarray, np.ndarray]:
        """A series' places along x in rising order, and a column's values there."""
        if self.categories:
            x = np.array([self.categories.index(as_text(v)) for v in series.table[self.x]], float)
        else:
            x = series.numbers(self.x)
        order = np.argsort(x, kind="stable")
        return x[order], series.numbers(column)[order]

    def add(self, series: Source, column: str, *, size: bool = False, twin: bool = False) -> None:
        """Draw a column, or with `size` its absolute value, on the first or the twin y axis."""
        if not any(same_series(series, earlier) for earlier in self.series):
            self.series.append(series)
        index = [same_series(series, other) for other in self.series].index(True)
        if twin and self.twin is None:
            self.twin = self.ax.twinx()
            self.twin.spines["top"].set_visible(False)
        ax = self.twin if twin and self.twin else self.ax

        (x, y), (_, error) = self.points(series, column), self.points(series, f"{column}_se")
        name = style.column_name(column)
        if size:
            y, name = np.abs(y), f"|{name}|"
        # A band stops short of zero, where it would stretch a logarithmic axis without end.
        is_signed = column not in style.LOOKS or (column == "residual" and not size)
        low = y - error if is_signed or (y < 0).any() else np.maximum(y - error, y / 10)
        (line,) = ax.plot(x, y, markersize=4, markevery=math.ceil(len(x) / MOST_MARKERS))
        band = ax.fill_between(x, low, y + error, alpha=0.15, linewidth=0)
        self.curves.append(Curve(index, column, name, line, band))

    def scale_x(self) -> None:
        """Fit the x axis to everything that is on the panel by now."""
        if self.categories:
            scales.name_x(self.ax, self.categories)
        else:
            places = np.concatenate([np.asarray(curve.line.get_xdata()) for curve in self.curves])
            scales.scale_x(self.ax, self.x, places)

    def finish(self, title: str, *, log: bool = False) -> Axes:
        """Scale, style and label everything that is on the panel by now."""
        self.scale_x()
        if log:
            self._scale_y()
        self.ax.tick_params(which="both", labelsize=8)
        self.ax.set_xlabel(scales.axis_label(self.x, self.series))
        self.ax.set_ylabel(scales.unit(self.columns, self.series))
        if self.twin:
            self.twin.set_ylabel("risk")
            self.twin.tick_params(labelsize=8)

        common, names = title_and_labels(self.series)
        for curve in self.curves:
            label = ": ".join(filter(None, [names[curve.series], curve.name]))
            curve.line.set_label(style.literal(label))
        entries = legend.dress(self.curves, self.series, names)
        rows = legend.draw(self.ax, [*entries, *self._other_entries()])
        style.set_title(self.ax, title, common, pad=6 + LEGEND_ROW * rows)
        return self.ax

    def _scale_y(self) -> None:
        """Make the y axis logarithmic, unless that would hide negative values."""
        shared = self.ax.get_shared_y_axes().get_siblings(self.ax)
        values = np.concatenate([curve.y for ax in shared for curve in Panel.on(ax).curves])
        risks = np.concatenate([series.numbers("risk") for series in self.series])
        in_loss_units = all(column in style.LOSS_LOOKS for column in self.columns)
        risk = risks[risks > 0].min() if in_loss_units and (risks > 0).any() else 0.0
        share = NEGLIGIBLE_IN_HISTORY if self.x == "epoch" else NEGLIGIBLE
        scales.scale_y(self.ax, values, negligible=share * risk)

    def _other_entries(self) -> list[Artist]:
        """Whatever else has a label, such as our marks and the user's own lines, once each."""
        own = [curve.line for curve in self.curves]
        by_label = {
            label: handle
            for ax in filter(None, [self.ax, self.twin])
            for handle, label in zip(*ax.get_legend_handles_labels())
            if handle not in own
        }
        return list(by_label.values())
