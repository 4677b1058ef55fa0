"""The terms of the test error, put together the same way for the limit and for a simulation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bvdjax import checks


class Errors(NamedTuple):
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

    Example:
        >>> from bvdjax import random_features as rf
        >>> errors = rf.limit("relu", psi1=[0.5, 2, 8])
        >>> errors.bias.shape, errors.by_name()["init*sampling"].shape
        ((3,), (3,))
    """

    test_error: np.ndarray
    train_error: np.ndarray
    objective: np.ndarray
    bias: np.ndarray
    var_sampling: np.ndarray
    var_init: np.ndarray
    var_noise: np.ndarray
    variances: dict[str, np.ndarray]

    def by_name(self) -> dict[str, np.ndarray]:
        """All of the above in one flat dict, as a table's columns."""
        fields = self._asdict()
        del fields["variances"]
        return fields | self.variances


class Response(NamedTuple):
    """One student's errors when its labels are a unit teacher alone, or unit noise alone.

    A fit is linear in its labels, so these two responses give every signal and noise level.

    Attributes:
        mean: Test error of the prediction averaged over features and training inputs.
        init: Variance over features, of the prediction averaged over training inputs.
        sampling: Variance over training inputs, of the prediction averaged over features.
        interaction: The rest of the variance.
        train_shared: Training error of the prediction averaged over features.
        train_init: What one draw of the features adds to that.
        objective: Training error plus the penalty.
    """

    mean: np.ndarray
    init: np.ndarray
    sampling: np.ndarray
    interaction: np.ndarray
    train_shared: np.ndarray
    train_init: np.ndarray
    objective: np.ndarray


def combine(
    to_teacher: Response,
    to_noise: Response,
    signal: np.ndarray,
    noise: np.ndarray,
    members: np.ndarray,
) -> Errors:
    """The errors of an average of `members` students, at these variances of teacher and noise."""
    signal, noise, members = np.broadcast_arrays(signal, noise, members)
    taught, noisy = _scaled(to_teacher, signal, members), _scaled(to_noise, noise, members)
    var_init = taught.init + taught.interaction
    var_noise = noisy.mean + noisy.init + noisy.sampling + noisy.interaction
    return Errors(
        test_error=taught.mean + taught.sampling + var_init + var_noise,
        train_error=taught.train_shared + taught.train_init + noisy.train_shared + noisy.train_init,
        objective=taught.objective + noisy.objective,
        bias=taught.mean,
        var_sampling=taught.sampling,
        var_init=var_init,
        var_noise=var_noise,
        variances={
            "init": taught.init,
            "sampling": taught.sampling,
            "noise": noisy.mean,
            "init*sampling": taught.interaction,
            "init*noise": noisy.init,
            "sampling*noise": noisy.sampling,
            "init*sampling*noise": noisy.interaction,
        },
    )


def _scaled(response: Response, variance: np.ndarray, members: np.ndarray) -> Response:
    """The response to labels of this variance. Averaging divides what depends on the features."""
    scaled = {}
    for name, value in response._asdict().items():
        weight = variance / members if name in ("init", "interaction", "train_init") else variance
        scaled[name] = weight * np.where(weight > 0, value, 0)  # 0 times inf is 0 here, not NaN
    return Response(**scaled)


# What each setting must be, in words and as a test.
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


def as_arrays(**settings: ArrayLike) -> list[np.ndarray]:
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
