"""The terms of the test error, put together the same way for the limit and for a simulation."""

from typing import Any, NamedTuple

import numpy as np

from bvdjax import checks


class Terms(NamedTuple):
    """Errors of an average of students. Each has the broadcast shape of the arguments.

    `test_error = bias + var_sampling + var_init + var_noise = bias + sum(variances.values())`.

    Attributes:
        test_error: Mean squared distance from the noiseless teacher.
        train_error: Mean squared residual on the noisy labels, without the penalty.
        objective: What each student minimises: its own training error plus the penalty.
        bias: Test error of the prediction averaged over all three sources.
        var_sampling: Variance over training inputs, with noise and features averaged out.
        var_init: Variance over features, with noise averaged out.
        var_noise: Variance over label noise.
        variances: The symmetric split, keyed "init", "sampling", "noise", "init*sampling",
            "init*noise", "sampling*noise" and "init*sampling*noise".
    """

    test_error: Any
    train_error: Any
    objective: Any
    bias: Any
    var_sampling: Any
    var_init: Any
    var_noise: Any
    variances: dict[str, Any]

    def by_name(self) -> dict[str, Any]:
        """All of the above in one flat dict, as a table's columns."""
        return dict(zip(self._fields, self[:-1])) | self.variances


class Response(NamedTuple):
    """One student's errors when its labels are a unit teacher alone, or unit noise alone.

    A fit is linear in its labels, so these two responses give every signal and noise level.
    """

    mean: Any  # test error of the prediction averaged over features and inputs
    init: Any
    sampling: Any
    interaction: Any
    train_shared: Any  # training error of the prediction averaged over features
    train_init: Any  # what one draw of features adds to that
    objective: Any


def combine(teacher: Response, jitter: Response, signal: Any, noise: Any, members: Any) -> Terms:
    """Scale both responses, and divide whatever involves the features by `members`."""
    signal, noise, members = np.broadcast_arrays(signal, noise, members)

    def scaled(response: Response, level: np.ndarray) -> Response:
        own = level / members
        weights = Response(level, own, level, own, level, own, level)
        # An infinite term of weight zero is absent, not NaN.
        return Response(*(w * np.where(w > 0, value, 0) for w, value in zip(weights, response)))

    f, e = scaled(teacher, signal), scaled(jitter, noise)
    var_init, var_noise = f.init + f.interaction, e.mean + e.init + e.sampling + e.interaction
    return Terms(
        test_error=f.mean + f.sampling + var_init + var_noise,
        train_error=f.train_shared + f.train_init + e.train_shared + e.train_init,
        objective=f.objective + e.objective,
        bias=f.mean,
        var_sampling=f.sampling,
        var_init=var_init,
        var_noise=var_noise,
        variances={
            "init": f.init,
            "sampling": f.sampling,
            "noise": e.mean,
            "init*sampling": f.interaction,
            "init*noise": e.init,
            "sampling*noise": e.sampling,
            "init*sampling*noise": e.interaction,
        },
    )


_RATIO = "a finite number above 0", lambda x: (x > 0) & (x < np.inf)
_VARIANCE = "a finite variance of at least 0", lambda x: (x >= 0) & (x < np.inf)
_RULES = {
    "psi1": _RATIO,
    "psi2": _RATIO,
    "signal": _VARIANCE,
    "noise": _VARIANCE,
    "ridge": ("a number of at least 0", lambda x: x >= 0),
    "time": ("a number above 0, or inf", lambda x: x > 0),
    "members": ("a whole number of at least 1, or inf", lambda x: (x >= 1) & (x == np.floor(x))),
}


def checked(**settings: Any) -> list[np.ndarray]:
    """The settings as float64 arrays, if each is in its range and they broadcast together."""
    arrays = {}
    for name, value in settings.items():
        wanted, allowed = _RULES[name]
        array = checks.as_numpy(name, value)
        if array.dtype.kind not in "iuf":
            raise ValueError(f"{name} holds {array.dtype} values, but must be {wanted}.")
        arrays[name] = array = array.astype(np.float64)
        if not (good := allowed(array)).all():
            raise ValueError(f"{name} holds {array[~good][0]:g}, but must be {wanted}.")
    shapes = {name: array.shape for name, array in arrays.items() if array.ndim}
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"The shapes {shapes} do not broadcast. For a grid, give each its own axis, as in "
            "psi1[:, None]."
        ) from None
    return list(arrays.values())
