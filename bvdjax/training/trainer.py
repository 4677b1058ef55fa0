"""Training all trials of one model, from the user's arguments to the kept weights."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import optax

from bvdjax import devices
from bvdjax.models import examples
from bvdjax.models.adapters import as_model
from bvdjax.models.cost import cost, nbytes
from bvdjax.models.model import check_head
from bvdjax.models.networks import Network
from bvdjax.training import hosts, placement, rates
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.engine import Engine
from bvdjax.training.freezing import Frozen, Partition
from bvdjax.training.ledger import Report as Report
from bvdjax.training.loop import Loop
from bvdjax.training.objective import Augment, Objective, Penalty
from bvdjax.training.optimizers import Updater, paper_sgd
from bvdjax.training.programs import Program, shapes_of
from bvdjax.training.scopes import Scope
from bvdjax.training.settings import Training
from bvdjax.training.state import NEVER, Batch, Numbers, Outcome, Shared
from bvdjax.training.supervisor import Supervisor, assignment
from bvdjax.types import ArrayLike, Inputs, PyTree, UserModel, Variables

STRETCH = 1.5  # seconds on the device between looks at the clock, the progress bar and Ctrl-C
MASK_FROM = 0.75  # from this subsample on, masking all the rows is faster than gathering a subset
FLOPS_PER_BYTE = 25  # the elementwise work on a byte of activations, in a matrix product's flops
FLOPS_PER_ROW = 4000  # likewise for shuffling a row, gathering it and taking its loss


class Trainer:
    """All trials of one model. Building it checks the arguments, and runs nothing large.

    The arguments are those of `train`, and:

    Args:
        back_off: Whether to search for a rate, and lower it if training fails. By default only if
            `training` has no rate.

    Attributes:
        training: The settled settings. After `run` they hold the `learning_rate` and `max_step`
            that really trained, which are `None` beside a user's optimiser.
        epochs: A trial's passes over its subset, which `steps` decides if it is set.
        updates: A trial's steps in all.
        parameters: How many numbers one trial has, frozen ones included.
        outcome_bytes: The size of all trials' outcomes, with the frozen parameters once.
    """

    def __init__(
        self,
        model: UserModel,
        x: Inputs,
        y: ArrayLike,
        training: Training,
        *,
        optimizer: optax.GradientTransformation | None = None,
        weights: ArrayLike | None = None,
        grid: Mapping[str, int] | None = None,
        augment: Augment | None = None,
        penalty: Penalty | None = None,
        validation: Sequence[PyTree] | None = None,
        frozen: Frozen = None,
        back_off: bool | None = None,
    ) -> None:
        _refuse_conflicts(training, optimizer, validation, augment=augment, penalty=penalty)
        self.loss, self._scope = examples.network_loss(training.loss), Scope()
        self.model, self.x = as_model(model, self.loss), examples.inputs(x)
        self._sample = self._as_stored(examples.take(self.x, slice(2)))
        # A new function, so that JAX cannot answer from a trace of what `init` did before.
        variables = jax.eval_shape(lambda x: self.model.init(jax.random.key(0), x), self._sample)
        self.tokens, _, self.outputs = examples.output_shape(self.model, variables, self.x)
        y, weights = self._targets(self.x, y, weights)
        self._validation = None if validation is None else self._validation_set(validation)

        self._backs_off = optimizer is None and (
            training.learning_rate is None if back_off is None else back_off
        )
        if optimizer is None and training.learning_rate is None:
            guess = rates.USUAL_RATE
            if isinstance(model, Network) and model.parameterization == "mean_field":
                standardised = (y - np.array(model.output_offsets or 0)) / model.output_scale
                guess = rates.mean_field_rate(self.x, standardised, self.loss)
            training = training.replace(learning_rate=guess)
        self.training = training.settled()
        self._first_choice = rates.Choice(training.learning_rate or 0.0, training.max_step or 0.0)
        self.draws = Draws(self.training, y, weights, self.outputs, grid)
        self._mine = hosts.my_trials(self.draws.trials)
        self._count_updates()

        self._partition = Partition(variables["params"], frozen)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
        self.cost = cost(self.model, variables, self._sample)
        self.loop = self._loop(variables, optimizer, augment, penalty)
        # It runs once, so on a CPU optimising it would take longer than it saves.
        options = {"xla_backend_optimization_level": 0} if devices.on_cpu() else None
        arguments = self.draws.key("init", 0), self._sample, self._numbers()._replace(max_step=None)
        self._start = Program(self.loop.start, (), arguments, options)
        self._state_shapes, frozen_shapes = shapes_of(self._start.results)
        self.outcome_bytes = nbytes(self._state_shapes.outcome) * self.draws.trials
        self.outcome_bytes += nbytes(frozen_shapes)
        self.engine = self._engine(frozen_shapes)
        devices.require_host_memory(self.outcome_bytes)

    @property
    def layout(self) -> placement.Layout:
        """How the work is cut up. It may be set before `run`."""
        return self.engine.layout

    @layout.setter
    def layout(self, layout: placement.Layout) -> None:
        self.engine.layout = layout

    @property
    def masked(self) -> bool:
        """Whether every trial passes over all rows, and weighs those of others by 0."""
        return self.loop.masked

    @property
    def work(self) -> float:
        """Roughly this process's cost, in the floating-point operations of a matrix product."""
        per_row = self.cost.flops + FLOPS_PER_BYTE * self.cost.activations + FLOPS_PER_ROW
        rows = self.draws.pool if self.masked else self.draws.size
        epochs = self.updates / self._batches + self.loop.extra_passes
        return per_row * rows * epochs * len(self._mine)

    @property
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        """What updates the `trainable` parameters."""
        if self.loop.updater is not None:
            return self.loop.updater.optimizer
        rate = assignment(self.loop, self.draws, 0, self.training.learning_rate).rate
        return paper_sgd(rate, self._numbers())

    def trainable(self, params: PyTree) -> PyTree:
        """The parameters, with `None` in place of the frozen ones."""
        return self._partition.trainable(params)

    def lowered(self, platform: str | None = None) -> jax.stages.Lowered:
        """The program that advances one chunk of trials on every local device."""
        return self._program().lowered(platform)

    def compile(self) -> jax.stages.Compiled:
        """That program, compiled."""
        return self._program().compile()

    def prepare(self) -> None:
        """Compile what `run` needs. Safe to call ahead of time, from another thread."""
        with self._scope.entered():
            self._start.compile()
            self.compile()

    def run(self, checkpoints: Checkpoints, report: Callable[[Report], object]) -> Outcome:
        """Train what is left of every trial.

        Returns:
            The outcomes, stacked on the host. Frozen parameters are views of one array.
        """
        try:
            data = self._as_stored(self.x), self._validation
            supervisor = Supervisor(self.engine, self.draws, self._start, self._numbers(), *data)
            check_head(self.model, supervisor.first_variables(), examples.take(self.x, slice(8)))
            devices.float64_devices()  # if JAX may not use the CPU, fail before training
            in_flight = min(self.engine.capacity * self.engine.layout.threads, len(self._mine)) + 1
            checkpoints.require(self.outcome_bytes + in_flight * nbytes(self._state_shapes))
            outcome, choice = supervisor.train(
                self._first_choice, self._backs_off, checkpoints, report
            )
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            if not devices.out_of_memory(error):
                raise
            raise ValueError(
                "Training ran out of memory, which training fewer trials at once did not cure. Use "
                "a narrower network, a smaller batch_size= or fewer rows, or stop other programs "
                "that use the device."
            ) from error
        trained_at = {"learning_rate": choice.rate or None, "max_step": choice.max_step or None}
        self.training = self.draws.training = self.training.replace(**trained_at)
        return outcome

    def _program(self) -> Program:
        return self.engine.program(min(self.engine.capacity, len(self._mine)), self._numbers())

    def _as_stored(self, x: Inputs) -> Inputs:
        def convert(a: np.ndarray) -> np.ndarray:
            return a.astype(self.model.dtype, copy=False) if a.dtype.kind == "f" else a

        return jax.tree.map(convert, x)

    def _targets(
        self, x: Inputs, y: ArrayLike, weights: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = examples.count(x), self.tokens, self.outputs
        y, weights = examples.targets(y, weights, self.loss, *shape)
        return y if y.dtype.kind == "i" else y.astype(np.float32), weights.astype(np.float32)

    def _validation_set(self, validation: Sequence[PyTree]) -> tuple[Inputs, Batch]:
        x, y, weights = validation if len(validation) == 3 else (*validation, None)
        try:
            x = self._as_stored(examples.inputs(x))
            given, wanted = (jax.tree.map(lambda a: a.shape[1:], tree) for tree in (x, self.x))
            if given != wanted:
                raise ValueError(f"Its rows have shape {given}, but must have x's, {wanted}.")
            y, weights = self._targets(x, y, weights)
        except ValueError as error:
            raise ValueError(f"validation= cannot be used. {error}") from error
        return x, Batch(np.arange(len(y), dtype=np.int32), y, weights)

    def _count_updates(self) -> None:
        training = self.training
        self._batches = math.ceil(self.draws.size / training.batch_size)
        self.updates = training.steps or training.epochs * self._batches
        self.epochs = math.ceil(self.updates / self._batches)
        if training.record and training.record[-1] > self.epochs:
            raise ValueError(
                f"record= has epoch {training.record[-1]}, but {self.updates} steps on "
                f"{self.draws.size} rows end in epoch {self.epochs}. Keep it within that."
            )

    def _numbers(self) -> Numbers:
        training = self.training
        return Numbers(
            epochs=np.array(self.epochs, np.int32),
            updates=np.array(self.updates, np.int32),
            patience=np.array(min(training.patience or NEVER, NEVER), np.int32),
            record=np.array(training.record, np.int32),
            constant_loss=np.array(self.draws.constant_loss, np.float32),
            strict=np.array(False, np.bool),
            momentum=np.array(training.momentum, np.float32),
            weight_decay=np.array(training.weight_decay / self.model.rate_scale, np.float32),
            max_step=None if training.max_step is None else np.array(training.max_step, np.float32),
            warmup=np.array(training.warmup, np.int32),
            decay_every=np.array(training.decay_every or NEVER, np.int32),
            schedule_epoch=np.array(self.updates / training.epochs, np.float32),
        )

    def _loop(
        self,
        variables: Variables,
        optimizer: optax.GradientTransformation | None,
        augment: Augment | None,
        penalty: Penalty | None,
    ) -> Loop:
        training, size = self.training, self.draws.size
        full_batch, rows = training.batch_size >= size, min(size, training.batch_size)
        objective = Objective(self.model, self.loss, self._partition, augment, penalty, rows)
        assert training.subsample is not None
        masked = full_batch and objective.rowwise and training.subsample >= MASK_FROM
        trainable = self.trainable(variables["params"])
        return Loop(
            dataclasses.replace(objective, piece=self.draws.pool) if masked else objective,
            updater=None if optimizer is None else Updater.of(optimizer, trainable),
            batch_size=None if full_batch else training.batch_size,
            masked=masked,
            cuts_short=not full_batch and training.steps is not None,
            keeps_best=training.keep == "best",
            validates=self._validation is not None,
        )

    def _engine(self, frozen: list[PyTree]) -> Engine:
        x = examples.shapes(self._sample, self.draws.pool)
        shared = shapes_of(Shared(x, frozen, self._validation))
        own = self._state_shapes, shapes_of(assignment(self.loop, self.draws, 0, None))
        layout = placement.layout(
            self.cost,
            state=nbytes(own),
            data=nbytes(shared),
            rows=self.loop.objective.piece,
            trials=len(self._mine),
            rowwise=self.loop.objective.rowwise,
            masked=self.loop.masked,
        )
        # Under vmap a convolution becomes a grouped one. On an H100 those were slow, and on large
        # activations broke the compiler for the rest of the process.
        if layout.chunk > 1 and self.loop.objective.convolves(own[0].variables, own[1], shared):
            layout = layout._replace(chunk=1)
        return Engine(self.loop, layout, own, shared, STRETCH)


def _refuse_conflicts(
    training: Training,
    optimizer: optax.GradientTransformation | None,
    validation: Sequence[PyTree] | None,
    **functions: object,
) -> None:
    if optimizer is not None and training.weight_decay:
        raise ValueError(
            "weight_decay= belongs to the default SGD. Put it into your optimizer= instead, as in "
            "optax.adamw(1e-3, weight_decay=0.01)."
        )
    if optimizer is not None and training.max_step:
        raise ValueError(
            "max_step= belongs to the default SGD. Chain optax.clip_by_global_norm before your "
            "optimizer= instead."
        )
    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise ValueError("validation= must be (x, y) or (x, y, weights).")
        if training.keep == "last":
            raise ValueError("validation= chooses the epoch to keep. Leave out keep='last'.")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ValueError(f"{name}= is {function!r}. Pass a function.")
