"""Choosing the x axis, splitting a grid into series (one line for each term), and naming them."""

from collections.abc import Sequence

from bvdjax.plots.sources import Source, as_text


def choose_x(sources: Sequence[Source], x: str | None) -> str:
    """`x` if every source has it. By default, the first axis that they share and that varies."""
    if x is None:
        axes = dict.fromkeys(axis for source in sources for axis in source.axes)
        shared = [c for c in (*axes, "parameters") if all(source.has(c) for source in sources)]
        if not shared:
            raise ValueError(
                f"There is no axis that all the data has, among {list(axes)}. Pass x= a column "
                "that it shares, or draw each run alone."
            )
        varying = [axis for axis in shared if any(axis in source.varying for source in sources)]
        x = (varying or shared)[0]
    for source in sources:
        source.require(x)
    return x


def other_axes(source: Source, x: str) -> list[str]:
    """The varying axes that `x` does not account for.

    A column that is no axis, such as the parameter count, stands in for the first axis along
    which it changes.
    """
    varying = source.varying
    if x in source.axes:
        return [axis for axis in varying if axis != x]
    for axis in varying:
        others = [other for other in varying if other != axis]
        if not others or source.table.groupby(others)[x].nunique().max() > 1:
            return others
    return varying[1:]


def split(source: Source, x: str, by: Sequence[str] = ()) -> list[Source]:
    """One series for each value of `by`, which by default is the grid's other axis."""
    others = other_axes(source, x)
    if not by:
        columns, unplaced = others[:1], others[1:]
    else:
        columns = [column for column in by if source.has(column)]
        key = source.table[[x, *columns]].map(as_text)
        unplaced = [axis for axis in others if axis not in columns and key.duplicated().any()]
    if unplaced:
        choices = "; ".join(f"{axis} is {', '.join(source.values(axis))}" for axis in unplaced)
        example = ", ".join(f"{axis}={source.table[axis].tolist()[0]!r}" for axis in unplaced)
        raise ValueError(
            f"{source} varies in more than {' and '.join([x, *columns])}: {choices}. "
            f"Choose with a keyword, as in {example}."
        )
    if source.table[[x, *source.axes, *columns]].map(as_text).duplicated().any():
        raise ValueError(
            f"{source} has several rows for one {x}. Average them, or add a column that tells "
            "them apart."
        )
    constant = [axis for axis in source.axes if axis != x and axis not in source.varying]
    return slices(source, [*constant, *columns])


def slices(source: Source, columns: Sequence[str]) -> list[Source]:
    """The source cut into one part for each combination of the columns' values that it has."""
    parts = [source]
    for column in columns:
        parts = [part.narrowed(column, value) for part in parts for value in part.values(column)]
    return parts


def same_series(a: Source, b: Source) -> bool:
    """Whether both are the same rows of the same run, under the same label."""
    return a.origin is b.origin and (a.label, a.fixed) == (b.label, b.fixed)


def title_and_labels(series: Sequence[Source]) -> tuple[str, list[str]]:
    """What all the series have in common, for a title, and what sets each apart, for a legend."""
    phrases = [
        [one.label or run_name(one, series), *(f"{k} = {v}" for k, v in one.fixed.items())]
        for one in series
    ]
    labels = {one.label for one in series}
    common = [p for p in phrases[0] if p not in labels and all(p in other for other in phrases)]
    names = [", ".join(p for p in own if p and p not in common) for own in phrases]
    if len(series) > 1:
        names = [name or "all" for name in names]
    return ", ".join(filter(None, common)), names


def run_name(source: Source, among: Sequence[Source]) -> str:
    """A run's name, extended by its folder, its settings or a number if another run shares it."""
    namesakes = list({id(s.origin): s for s in among if s.name == source.name}.values())
    if len(namesakes) == 1:
        return source.name or ("table" if any(other.name for other in among) else "")
    if source.folder and len({other.folder for other in namesakes}) == len(namesakes):
        return source.folder
    differing = [
        setting
        for setting in source.recipe
        if setting != "widths" and len({str(other.recipe.get(setting)) for other in namesakes}) > 1
    ]
    settings = {tuple(str(other.recipe.get(key)) for key in differing) for other in namesakes}
    if len(differing) <= 2 and len(settings) == len(namesakes):
        return ", ".join(f"{key} = {as_text(source.recipe[key])}" for key in differing)
    number = 1 + [other.origin is source.origin for other in namesakes].index(True)
    return f"{source.name or 'table'} {number}"
