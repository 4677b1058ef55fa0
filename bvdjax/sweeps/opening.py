"""The few lines with which a run says what it will train on."""

import math
from collections.abc import Callable, Iterator, Sequence

from bvdjax import devices
from bvdjax.progress import counted
from bvdjax.sweeps.study import Plan
from bvdjax.training.settings import duration
from bvdjax.training.speed import product_rate

LONG = 120  # seconds from which a run on a CPU says how long it will take

SAMPLINGS = {
    "halves": "pairs of trials share no row, and the variances are taken within pairs",
    "subsample": "the subsets overlap, as in the paper, which understates the variances",
    "bootstrap": "drawn with replacement",
    "disjoint": "no two trials share a row",
}


def opening_lines(plans: Sequence[Plan], total: int, weights_place: str | None) -> Iterator[str]:
    """The data, the trials, the training and its cost.

    Args:
        plans: The points that are left to do, of `total`.
        weights_place: Where their weights will be kept, if they will.
    """

    def each(describe: Callable[[Plan], object]) -> str:
        """What the points have, without repeats."""
        values = list(dict.fromkeys(str(describe(plan)) for plan in plans))
        return " or ".join(values) if len(values) < 5 else f"{values[0]} to {values[-1]}"

    sizes = each(
        lambda p: f"{len(p.data.y_train):,} rows to train on, {len(p.data.y_test):,} to test"
    )
    yield f"{each(lambda p: p.data.name)}: {sizes}"
    yield from (f"  {note}" for note in dict.fromkeys(n for p in plans for n in p.data.notes))
    trials = counted(each(lambda p: p.job.draws.trials), "trial")
    rows = each(lambda p: f"{p.job.draws.size:,}")
    yield f"{trials}, each on {rows} of those rows: {each(_sampling)}"
    if any(plan.recipe.corruption for plan in plans):
        yield f"Training labels corrupted: {each(lambda p: f'{p.recipe.corruption:.0%}')}"
    if any(plan.recipe.label_noise for plan in plans):
        yield f"Noise added to the training targets: {each(lambda p: p.recipe.label_noise)}"
    if "epochs" not in plans[0].unused:
        yield (
            f"{each(_model)}: {each(_length)} in batches of "
            f"{each(lambda p: min(p.recipe.batch_size, p.job.draws.size))}, by {each(_optimizer)}"
        )
    size = sum(plan.job.weight_bytes for plan in plans)  # an estimator's is not known ahead
    if weights_place:
        kept = f"take about {_bytes(size)}" if size else "are kept"
        fate = f"{kept} in {weights_place}, unless keep_weights is off"
    else:
        fate = "are not kept"
    yield f"{len(plans)} of {total} points to do. Their weights {fate}."
    if devices.on_cpu():
        work = sum(plan.job.work for plan in plans)
        if work > 1e12 and (seconds := work / product_rate()) > LONG:
            yield (
                f"On {devices.describe()} this takes about {duration(seconds)}. Shrink it with "
                "fewer trials, widths or epochs."
            )


def _sampling(plan: Plan) -> str:
    if plan.recipe.sampling == "halves" and not plan.job.draws.pairs:
        return "drawn as pairs of halves"
    return SAMPLINGS[str(plan.recipe.sampling)]


def _model(plan: Plan) -> str:
    recipe = plan.recipe
    return "Your model" if "model" in plan.code else f"A {recipe.parameterization} {recipe.network}"


def _length(plan: Plan) -> str:
    steps, epochs = plan.recipe.steps, plan.recipe.epochs
    return counted(f"{steps:,}", "step") if steps else counted(f"{epochs:,}", "epoch")


def _optimizer(plan: Plan) -> str:
    rate = plan.recipe.learning_rate
    return "your optimiser" if "optimizer" in plan.code else f"SGD at {rate:g}"


def _bytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"
