"""Teacher and student networks with every layer trained, for which there is no closed form."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from bvdjax import checks
from bvdjax.models.adapters import from_function
from bvdjax.random_features.activations import Activation, as_function
from bvdjax.random_features.model import Inputs
from bvdjax.trials.train import train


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
class Network:
    """A perceptron as plain functions. Its `sizes` run from the inputs to one output."""

    sizes: tuple[int, ...]
    activation: Callable[[Any], Any]

    def start(self, uniform: Callable[[int], Any]) -> list[tuple[Any, Any]]:
        """Kernels and biases within +-1/sqrt(fan_in), given a source of numbers within +-1."""
        shapes = [(fan_in + 1, width) for fan_in, width in itertools.pairwise(self.sizes)]
        ends = np.cumsum([rows * columns for rows, columns in shapes]).tolist()
        numbers = uniform(ends[-1])  # one draw, since compiling each takes longer than training
        layers = [numbers[a:b].reshape(shape) for a, b, shape in zip([0, *ends], ends, shapes)]
        layers = [layer / (len(layer) - 1) ** 0.5 for layer in layers]
        return [(layer[:-1], layer[-1]) for layer in layers]

    def init(self, key: jax.Array, x: Any) -> list[tuple[Any, Any]]:
        return self.start(lambda count: jax.random.uniform(key, (count,), x.dtype, -1, 1))

    def readout(self, layers: list[tuple[Any, Any]], x: Any) -> tuple[Any, ...]:
        for kernel, bias in layers[:-1]:
            x = self.activation(x @ kernel + bias)
        return x, *layers[-1]

    def apply(self, layers: list[tuple[Any, Any]], x: Any) -> Any:
        hidden, kernel, bias = self.readout(layers, x)
        return hidden @ kernel + bias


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
    beside the default noise. Training uses a learning rate of 0.01 and a momentum of 0.9.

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
    """
    function, source = as_function(activation), Inputs(inputs)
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

    rng = np.random.default_rng(checks.whole("seed", seed, 0))
    teacher = Network((source.dimension, 100, 100, 1), function)
    layers = teacher.start(lambda count: rng.uniform(-1, 1, count))
    rng = np.random.default_rng([seed, samples])
    sets, test = source.draw(rng, 1, samples, examples)
    x = np.concatenate([sets[0], test])
    if source.rows is None:
        x /= np.sqrt(np.mean(x**2, axis=1, keepdims=True))
    x, truth = x.astype(np.float32), np.asarray(teacher.apply(layers, x))

    student = Network((source.dimension, *[width] * depth, 1), function)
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
        subsample=1.0,
        keep="last",
        record=tuple(steps),
        seed=int(rng.integers(2**31)),
        progress=False,
    )
    errors = np.stack([trials.predict(x[samples:], step) - truth[samples:] for step in steps])
    errors = errors.reshape(len(steps), -1, members, examples).swapaxes(0, 1)
    return Snapshots(
        test_error=np.mean(errors**2, axis=(2, 3)),
        ensemble_error=np.mean(errors.mean(axis=2) ** 2, axis=2),
        parameters=width * (source.dimension + (depth - 1) * width + 1),
    )
