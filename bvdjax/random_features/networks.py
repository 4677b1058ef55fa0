"""Teacher and student networks with every layer trained, for which there is no closed form."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.models.adapters import from_function
from bvdjax.random_features.activations import Activation, Elementwise, activate, as_function
from bvdjax.random_features.model import InputSource
from bvdjax.trials.train import train
from bvdjax.types import Array

# Each layer's kernel and bias.
type Layers = list[tuple[Array, Array]]

TEACHER_WIDTHS = 100, 100


class Snapshots(NamedTuple):
    """Test errors against the noiseless teacher, `[repeat, step]`.

    Attributes:
        test_error: The mean of the students' errors.
        ensemble_error: The error of the students' mean output.
        parameters: P, the number of weights in one student, biases not counted.
    """

    test_error: np.ndarray
    ensemble_error: np.ndarray
    parameters: int


@dataclasses.dataclass(frozen=True)
class Perceptron:
    """A student, as plain functions. Its `sizes` run from the inputs to one output."""

    sizes: tuple[int, ...]
    activation: Elementwise

    def init(self, key: jax.Array, x: Array) -> Layers:
        count = _weight_count(self.sizes)
        return _as_layers(jax.random.uniform(key, (count,), x.dtype, -1, 1), self.sizes)

    def readout(self, layers: Layers, x: Array) -> tuple[jax.Array, ...]:
        for kernel, bias in layers[:-1]:
            x = self.activation(_dense(x, kernel, bias))
        return tuple(jnp.asarray(array) for array in (x, *layers[-1]))

    def apply(self, layers: Layers, x: Array) -> Array:
        return _dense(*self.readout(layers, x))


def teacher_student(
    activation: Activation = "tanh",
    *,
    samples: int,
    width: int = 15,
    depth: int = 1,
    noise: float = 25.0,
    weight_decay: float = 0.0,
    members: int = 4,
    steps: Sequence[int] = (37, 162, 1000),
    inputs: int | ArrayLike = 196,
    repeats: int = 2,
    examples: int = 1000,
    seed: int = 0,
) -> Snapshots:
    """Train students on the noisy labels of a fixed random network, by full-batch descent.

    The teacher has two hidden layers of 100 units and is not normalised, so its output is small
    beside the default noise. Training uses a learning rate of 0.01 and a momentum of 0.9, in
    full float32 on every device.

    Args:
        activation: Of teacher and students alike: a name, or a JAX function.
        samples: N, the size of the training set.
        width: Units in each of a student's hidden layers.
        depth: Its number of hidden layers.
        noise: The variance of the label noise.
        weight_decay: Adds this multiple of every parameter to its gradient.
        members: Two or more students, which share their data and differ in their initial weights.
        steps: After how many steps to measure, in rising order.
        inputs: As in `simulate`. Gaussian inputs too are scaled to norm sqrt(D).
        repeats: Draws of the label noise. They share the inputs and the initial weights.
            Without noise there is one.
        examples: Test inputs, none of them trained on.
        seed: Fixes every draw. The teacher is the same whatever the samples and the students.

    Returns:
        The students' test errors and their ensemble's, `[repeat, step]`.

    Example:
        >>> from bvdjax import random_features as rf
        >>> snapshots = rf.teacher_student(samples=20, width=3, inputs=5, steps=(2, 4, 8))
        >>> snapshots.test_error.shape, snapshots.parameters
        ((2, 3), 18)
    """
    function, source = as_function(activation), InputSource(inputs)
    counts = {"samples": samples, "width": width, "depth": depth, "examples": examples}
    for name, count in counts.items():
        checks.whole(name, count)
    grid = {"noise": checks.whole("repeats", repeats), "init": checks.whole("members", members, 2)}
    if checks.between("noise", noise, 0) == 0 or repeats == 1:
        del grid["noise"]
    steps = [checks.whole("A step", step) for step in np.ravel(steps).tolist()]
    if not steps or steps != sorted(set(steps)):
        raise ValueError(f"steps is {steps}. Give at least one, in rising order.")
    decay = optax.add_decayed_weights(checks.between("weight_decay", weight_decay, 0))

    rng = np.random.default_rng([checks.whole("seed", seed, 0), samples])
    (x_train,), x_test = source.draw(rng, 1, samples, examples)
    x = np.concatenate([x_train, x_test])
    if source.rows is None:
        x /= np.sqrt(np.mean(x**2, axis=1, keepdims=True))
    x, truth = x.astype(np.float32), _teacher_outputs(activation, x, seed)

    student = Perceptron((source.dimension, *[width] * depth, 1), function)
    model = from_function(student.apply, student.readout, student.init)
    trials = train(
        dataclasses.replace(model, rowwise=True),  # lets the trials share one input matrix
        x[:samples],
        truth[:samples],
        loss="squared_error",
        label_noise=noise**0.5,
        grid=grid,
        optimizer=optax.chain(decay, optax.sgd(0.01, momentum=0.9)),
        epochs=steps[-1],
        batch_size=samples,
        sampling="subsample",
        subsample=1.0,
        keep="last",
        record=tuple(steps),
        seed=int(rng.integers(2**31)),
        progress=False,
    )
    errors = np.stack([trials.predict(x[samples:], step) - truth[samples:] for step in steps])
    # From [step, trial, example, 1] to [repeat, step, member, example].
    errors = errors.reshape(len(steps), -1, members, examples).swapaxes(0, 1)
    return Snapshots(
        test_error=np.mean(errors**2, axis=(2, 3)),
        ensemble_error=np.mean(errors.mean(axis=2) ** 2, axis=2),
        parameters=width * (source.dimension + (depth - 1) * width + 1),
    )


def _teacher_outputs(activation: Activation, x: np.ndarray, seed: int) -> np.ndarray:
    """The noiseless labels, `[example, 1]`, computed on the host in float64."""
    sizes = x.shape[1], *TEACHER_WIDTHS, 1
    numbers = np.random.default_rng(seed).uniform(-1, 1, _weight_count(sizes))
    *hidden_layers, (last_kernel, last_bias) = _as_layers(numbers, sizes)
    for kernel, bias in hidden_layers:
        x = activate(activation, np.asarray(x @ kernel + bias))
    return np.asarray(x @ last_kernel + last_bias)


def _weight_count(sizes: Sequence[int]) -> int:
    return sum((fan_in + 1) * width for fan_in, width in itertools.pairwise(sizes))


def _as_layers(numbers: Array, sizes: Sequence[int]) -> Layers:
    """Cut numbers within +-1 into kernels and biases within +-1/sqrt(fan_in).

    They come as one vector because compiling a draw for each layer takes longer than training.
    """
    layers = []
    for fan_in, width in itertools.pairwise(sizes):
        count = (fan_in + 1) * width
        rows = numbers[:count].reshape(fan_in + 1, width) / fan_in**0.5
        layers.append((rows[:-1], rows[-1]))
        numbers = numbers[count:]
    return layers


def _dense(x: Array, kernel: Array, bias: Array) -> Array:
    # By default a GPU would multiply in TF32, and a TPU in bfloat16.
    return jnp.matmul(x, kernel, precision="highest") + bias
