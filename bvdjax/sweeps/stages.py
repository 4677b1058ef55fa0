"""A point's way through a sweep: training, its kept weights, and its rows."""

import dataclasses
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bvdjax import checks, devices
from bvdjax.data.dataset import Dataset
from bvdjax.progress import Bar, say
from bvdjax.sweeps import columns
from bvdjax.sweeps.folder import RunFolder
from bvdjax.sweeps.formats import Json
from bvdjax.sweeps.points import Point
from bvdjax.sweeps.study import Plan
from bvdjax.sweeps.tables import Row
from bvdjax.training import hosts
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.trials.jobs import Callback, reporter, warn_of_poor_training
from bvdjax.trials.trials import Trials, Unstorable, load_trials


@dataclasses.dataclass
class Stages:
    """With several hosts, all of them train, and the first alone evaluates and stores.

    Attributes:
        tag: The run's own ending for the names of checkpoint folders.
        options, measure, callback, keep_weights, checkpoint_dir, save_every: As in `sweep`.
    """

    folder: RunFolder
    tag: str
    options: Json
    measure: columns.Measure | None
    callback: Callback | None
    keep_weights: bool
    checkpoint_dir: Path
    save_every: float
    show: bool

    def say(self, line: str) -> None:
        if self.show:
            say(line)

    def require_room(self, points: Sequence[tuple[Point, Plan]]) -> None:
        """Fail now, rather than hours in, if the weights will not fit."""
        size = sum(plan.job.weight_bytes for point, plan in points if not self._has_weights(point))
        if self.keep_weights and size > (free := shutil.disk_usage(self.folder.directory).free):
            raise ValueError(
                f"The weights need {size / 1e6:,.0f} MB, but {self.folder.directory} has "
                f"{free / 1e6:,.0f} MB free. Make room, choose another folder with out=, or pass "
                "keep_weights=False."
            )

    def run(self, point: Point, plan: Plan, bar: Bar) -> None:
        """Take a point from wherever it has got to its rows."""
        began, bar.label = time.monotonic(), str(point)
        saves = self.checkpoint_dir / f"{Path(point.name).name}-{self.tag}"
        checkpoints = Checkpoints(saves, interval=self.save_every)
        try:
            trained = None
            if hosts.by_leader(lambda: self._has_weights(point)):
                bar.skip(plan.job.work)
            else:
                trained = plan.job.run(
                    checkpoints, reporter(plan.job, bar, self.callback, point.cells)
                )
            hosts.by_leader(lambda: self._finish(point, plan, trained, began))
        except BaseException:
            checkpoints.flush()
            raise
        checkpoints.discard()
        with suppress(OSError):  # other points may still be using it
            self.checkpoint_dir.rmdir()

    def measure_again(self, points: Sequence[tuple[Point, Plan]]) -> None:
        """Replace the user's columns at finished points, since `measure` may have been edited."""
        for point, plan in points:
            if self._has_weights(point):
                trials = self._loaded(point, plan)
                if trials.settings.record:
                    self._put(
                        "history", point, [{}] * len(trials.settings.record), trials, plan.data
                    )
                self._put("results", point, [{}], trials, plan.data)
        if lacking := [str(point) for point, _ in points if not self._has_weights(point)]:
            checks.warn(
                f"measure was not computed again at {'; '.join(lacking)}, whose weights were not "
                "kept. Those rows hold what it gave when they were trained."
            )

    def _has_weights(self, point: Point) -> bool:
        return self.folder.weights(point).exists()

    def _loaded(self, point: Point, plan: Plan) -> Trials:
        assert plan.recipe.loss is not None
        trials = load_trials(self.folder.weights(point), plan.model).with_loss(plan.recipe.loss)
        return dataclasses.replace(trials, point=point.cells)

    def _keep(self, point: Point, trials: Trials) -> None:
        try:
            trials.save(self.folder.weights(point))
        except Unstorable as error:
            checks.warn(f"At {point}, only the results are kept. {error}")

    def _finish(self, point: Point, plan: Plan, trained: Trials | None, began: float) -> None:
        if trained is None:
            trials = self._loaded(point, plan)
        else:
            trials = dataclasses.replace(trained, point=point.cells)
            if self.keep_weights:
                self._keep(point, trials)
        warn_of_poor_training(trials, plan.job.draws.constant_loss, f"At {point}: ")
        targets = plan.job.targets(plan.data.y_test, plan.data.weights_test)
        rows = columns.tables_of(trials, plan.data, targets, self.options | {"progress": self.show})
        result, seconds = rows["results"][0], round(time.monotonic() - began, 2)
        rate = {name: getattr(trials.settings, name) for name in ("learning_rate", "max_step")}
        rate = {name: value for name, value in rate.items() if value and name not in plan.unused}
        rows["results"] = [{**result, **rate, "seconds": seconds, "device": devices.describe()}]
        for table, own in rows.items():  # the results last, as they mark the point finished
            self._put(table, point, own, trials, plan.data)
        remarks = f", test error {result['test_error']:.1%}" if "test_error" in result else ""
        if rate.get("learning_rate", plan.recipe.learning_rate) != plan.recipe.learning_rate:
            remarks += f", at a rate of {rate['learning_rate']:g}"
        self.say(f"{point}: risk {result['risk']:.4g}{remarks}, in {seconds:.0f} s")

    def _put(
        self, table: str, point: Point, rows: Sequence[Row], trials: Trials, data: Dataset
    ) -> None:
        """Store the rows, with `measure`'s columns where the table has them, and report them."""
        if table not in ("results", "history"):
            self.folder.put(table, point, rows)
            return
        names = None
        if self.measure:
            moments = (
                [trials.at(e) for e in trials.settings.record] if table == "history" else [trials]
            )
            extras = [columns.measured(self.measure, moment, data) for moment in moments]
            names = [name for extra in extras for name in extra]
            rows = [{**row, **extra} for row, extra in zip(rows, extras)]
        self.folder.put(table, point, rows, names)
        if self.callback and "risk" in rows[0]:  # new rows, not just new columns of measure's
            for row in rows:
                self.callback({"event": table, **row, **point.cells})
