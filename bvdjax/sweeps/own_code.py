"""Whether the user's model, optimiser and other code still do what they did when a run began."""

import json
from collections.abc import Mapping

from bvdjax.files import atomic, writing
from bvdjax.sweeps.folder import RunFolder
from bvdjax.sweeps.formats import Manifest
from bvdjax.sweeps.points import Axes, stored_values
from bvdjax.sweeps.study import Plan, Study
from bvdjax.trials import behaviour


def recognise_code(
    folder: RunFolder,
    manifest: Manifest,
    study: Study,
    axes: Axes,
    plans: Mapping[str, Plan],
    same_code: bool,
) -> None:
    """Refuse code that no longer behaves as it did, and store how it behaves at new points."""
    if manifest.unconfirmed and not same_code:
        raise ValueError(
            f"{folder.directory} was begun by bvdjax 0.2 or earlier, whose record of your "
            f"{' and '.join(manifest.unconfirmed)} can no longer be checked. If nothing in that "
            "code has changed, pass same_code=True once. Otherwise choose another folder with out=."
        )
    if not any(plan.code for plan in plans.values()):
        return
    path = folder.directory / "behaviour.json"
    stored = json.loads(path.read_text("utf-8")) if manifest.points and path.exists() else {}
    plans = dict(plans)
    if not set(plans) & set(stored):  # only new points, so ask an old one too
        for point in manifest.points:
            if (values := stored_values(point, axes)) is not None:
                plans[point["name"]] = study.plan(values)
                break
    for name, plan in plans.items():
        now = {code: plan.job.behaviour(code) for code in plan.code}
        if name not in stored or same_code:
            stored[name] = now
        for code, aspects in now.items():
            then = stored[name].get(code, {})
            if changed := [a for a in aspects if not _same(then.get(a), aspects[a])]:
                raise ValueError(
                    f"{folder.directory} holds a different run: {code} is not what it was, by "
                    f"its {changed[0]}. Choose another folder with out=; or, if only a library has "
                    "changed, pass same_code=True once."
                )
    manifest.unconfirmed = []
    with writing(folder.directory), atomic(path) as file:
        file.write(json.dumps(stored).encode())


def _same(then: behaviour.Signature | str | None, now: behaviour.Signature | str) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return behaviour.same(then, now)
    return then == now
