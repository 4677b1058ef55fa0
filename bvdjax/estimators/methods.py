"""The three ways to compute a block of examples in float64, and the choice between them."""

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.curves import Curves
from bvdjax.estimators.losses import CrossEntropy, Loss, SquaredError
from bvdjax.estimators.margins import NEIGHBOURS, Margins, StaticOptions, margins
from bvdjax.estimators.potentials import LastLayer, make_last_layer, margins_from_potentials
from bvdjax.estimators.products import SquaredShortcut, inner_products
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.softmax import SoftmaxShortcut
from bvdjax.estimators.terms import TERMS
from bvdjax.estimators.workers import MOST_THREADS, Workers
from bvdjax.types import Array, PyTree

# The rows of stacked margins. They travel as three arrays, since each one fetched takes time.
ROWS = (*TERMS, *NEIGHBOURS.values())

# The most values in the blocks being worked on: over all cores, or on one accelerator.
BLOCK = {"cpu": 2**24, "accelerator": 2**27}
SHARING_CORES = 8  # with more cores than this, blocks grow no smaller

# Where the shortcuts start to pay. Tables are looked up on the host, so an accelerator needs many
# more classes. They take about 4 kB for each member of each trial.
LEAST_MEMBERS = 8
LEAST_OUTPUTS_FOR_PRODUCTS = 32
LEAST_CLASSES_FOR_TABLES = {"cpu": 128, "accelerator": 4096}
LEAST_EXAMPLES_FOR_TABLES = 256
MOST_CURVES = 2**17


def _stacked(terms: dict[str, Margins]) -> Margins:
    absent = jax.tree.map(jnp.zeros_like, terms["risk"])
    return jax.tree.map(lambda *rows: jnp.stack(rows), *(terms.get(name, absent) for name in ROWS))


def directly(block: Problem, loss: Loss, options: StaticOptions) -> Margins:
    """The program that `Direct` compiles for a block."""
    return _stacked(margins(block, loss, np.float64, options))


def _by_shortcut(
    block: Problem,
    layer: LastLayer,
    known: PyTree,
    shortcut: type,
    loss: Loss,
    options: StaticOptions,
) -> tuple[Margins, jax.Array]:
    """`block.predictions` holds only the activations, as the weights are already on the device."""
    readout = Readout(block.predictions, layer.kernel)
    block = block._replace(predictions=readout)
    hidden = loss.arithmetic.stored(readout.hidden.transpose(2, 0, 1)).astype(jnp.float64)
    terms, inexact = margins_from_potentials(
        block, layer, shortcut(hidden, layer, known, loss), loss, options
    )
    return _stacked(terms), inexact


def _logit_layer(kernel: Array, bias: "Array | None", loss: Loss) -> LastLayer:
    """The last layer, with logits measured from the class of the largest bias.

    A shift of all logits changes no term, but would cost precision. That class is never masked.
    """
    layer = make_last_layer(kernel, bias, loss)
    shared = jnp.take_along_axis(layer.kernel, layer.bias.argmax(1)[:, None, None], 2)
    return layer._replace(kernel=layer.kernel - shared)


class Direct:
    """Forms every prediction of every member. It serves any loss, and arrays too."""

    threads = MOST_THREADS

    def __init__(
        self, problem: Problem, loss: Loss, options: StaticOptions, workers: Workers
    ) -> None:
        self.loss, self.options, self.workers = loss.using(workers.arithmetic), options, workers

    def suits(self, problem: Problem, loss: Loss) -> bool:
        """Whether what was prepared for an earlier batch holds for this one."""
        return loss.using(self.workers.arithmetic) == self.loss

    def prepare(self, problem: Problem, progress: bool) -> None:
        """Do what a batch needs before its blocks are computed side by side."""

    def block_sizes(self, problem: Problem) -> tuple[int, int]:
        """How many examples a block should have for speed, and how many it may have in memory."""
        trials, members, _, outputs = problem.shape
        stored = members if isinstance(problem.predictions, Readout) else members * outputs
        if problem.grouping is not None:
            stored += (len(problem.grouping) + members // trials) * outputs
        fits = self._fitting(trials * stored)
        if self.workers.kind == "cpu":
            return min(fits // 4, 512, 4 * self.options.room // (trials * outputs)), fits
        return min(fits, self.options.room // (trials * outputs)), fits

    def _fitting(self, values_per_example: int) -> int:
        sharing = min(self.workers.count, SHARING_CORES) if self.workers.kind == "cpu" else 1
        return BLOCK[self.workers.kind] // (values_per_example * sharing)

    def margins(self, block: Problem, place: int) -> Margins:
        """One block's margins as NumPy arrays, with `ROWS` on their first axis."""
        examples = block.shape.examples
        if self.loss.separable and not isinstance(block.predictions, Readout):
            block = _outputs_as_examples(block)
        stacked = jax.device_get(
            self.workers.run(directly, block, place=place, loss=self.loss, options=self.options)
        )
        by_output = stacked.by_example.reshape(len(ROWS), examples, -1)
        return stacked._replace(by_example=by_output.sum(2))


def _outputs_as_examples(block: Problem) -> Problem:
    """Under a loss that sums over outputs, this gives the same terms and saves a transposition."""
    trials, members, _, outputs = block.shape
    with jax.enable_x64(True):
        z, targets, truth = block.predictions, block.targets, block.truth
        return block._replace(
            predictions=jax.tree.map(lambda a: a.reshape(trials, members, -1, 1), z),
            targets=jax.tree.map(lambda a: a.reshape(-1, 1), targets),
            truth=jax.tree.map(lambda a: a.reshape(-1, 1), truth),
            example_weights=block.example_weights.repeat(outputs),
        )


class ByPotentials(Direct):
    """Takes a `Shortcut`, and goes the direct way for a block where that would lose digits."""

    threads = SHARING_CORES
    shortcut: type
    make_layer = staticmethod(make_last_layer)

    def __init__(
        self, problem: Problem, loss: Loss, options: StaticOptions, workers: Workers
    ) -> None:
        super().__init__(problem, loss, options, workers)
        self.weights = _weights(problem)
        self.layers = [
            workers.run(self.make_layer, *self.weights, place=place, loss=loss)
            for place in range(len(workers.places))
        ]

    def suits(self, problem: Problem, loss: Loss) -> bool:
        return all(map(_same, self.weights, _weights(problem)))

    def block_sizes(self, problem: Problem) -> tuple[int, int]:
        trials, members, _, outputs = problem.shape
        fits = self._fitting(trials * (members + outputs))
        quick = min(fits, 128) if self.workers.kind == "cpu" else fits
        return quick, fits

    def known(self, hidden: Array) -> PyTree:
        """What the shortcut needs besides the activations and the weights."""
        raise NotImplementedError

    def margins(self, block: Problem, place: int) -> Margins:
        hidden = block.readout.hidden
        stacked, inexact = jax.device_get(
            self.workers.run(
                _by_shortcut,
                block._replace(predictions=hidden),
                self.layers[place],
                self.known(hidden),
                place=place,
                shortcut=self.shortcut,
                loss=self.loss,
                options=self.options,
            )
        )
        return super().margins(block, place) if inexact else stacked


def _weights(problem: Problem) -> tuple[Array, "Array | None"]:
    return problem.readout.kernel, problem.readout.bias


def _same(a: "Array | None", b: "Array | None") -> bool:
    if a is b or a is None or b is None:
        return a is b
    return a.shape == b.shape and bool((a == b).all())


class ByProducts(ByPotentials):
    """Squared error from matrix products alone."""

    shortcut = SquaredShortcut

    def __init__(
        self, problem: Problem, loss: Loss, options: StaticOptions, workers: Workers
    ) -> None:
        super().__init__(problem, loss, options, workers)
        self.products = workers.run(inner_products, self.layers[0])

    def known(self, hidden: Array) -> PyTree:
        return self.products


class ByTables(ByPotentials):
    """Cross-entropy from a table of each member's log-sum-exp."""

    shortcut = SoftmaxShortcut
    make_layer = staticmethod(_logit_layer)

    def __init__(
        self, problem: Problem, loss: Loss, options: StaticOptions, workers: Workers
    ) -> None:
        super().__init__(problem, loss, options, workers)
        self.curves = Curves(self.layers[0], self.loss, workers)

    def prepare(self, problem: Problem, progress: bool) -> None:
        hidden = np.asarray(problem.readout.hidden)
        counts = np.asarray(problem.example_weights > 0)
        lowest, highest = np.empty((2, len(hidden), hidden.shape[2]))
        for trial, activations in enumerate(hidden):
            activations = activations if counts.all() else activations[counts]
            lowest[trial], highest[trial] = activations.min(0), activations.max(0)
        # An activation that is not finite needs no table, since its terms are NaN anyway.
        lowest, highest = np.nan_to_num([lowest, highest], posinf=0, neginf=0)
        self.curves.cover(lowest, highest, progress)

    def block_sizes(self, problem: Problem) -> tuple[int, int]:
        quick, fits = super().block_sizes(problem)
        if problem.shape.trials > 1 and self.workers.kind == "cpu":  # a centroid should be cached
            quick = min(quick, max(32, 2 * self.options.room // problem.shape.outputs))
        return quick, fits

    def known(self, hidden: Array) -> PyTree:
        return self.curves.look_up(np.asarray(hidden))


def fastest_method(problem: Problem, loss: Loss, examples: int, kind: str) -> type[Direct]:
    """The method for a test set of `examples` examples, of which `problem` is a batch."""
    trials, members, _, outputs = problem.shape
    is_plain_readout = isinstance(problem.predictions, Readout) and problem.grouping is None
    if not is_plain_readout or members < LEAST_MEMBERS:
        return Direct
    # A shortcut knows one loss's potential, which a subclass need not share.
    if type(loss) is SquaredError and outputs >= max(LEAST_OUTPUTS_FOR_PRODUCTS, trials):
        return ByProducts
    tables_pay = (
        outputs >= LEAST_CLASSES_FOR_TABLES[kind]
        and examples >= LEAST_EXAMPLES_FOR_TABLES
        and trials * members <= MOST_CURVES
    )
    return ByTables if type(loss) is CrossEntropy and tables_pay else Direct
