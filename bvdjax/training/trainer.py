"""Running the loop for every trial: in chunks that fit, in stretches that can be saved."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
import numpy as np
import optax

from bvdjax import devices, sharding
from bvdjax.models import examples
from bvdjax.models.adapters import as_model
from bvdjax.models.cost import cost, nbytes
from bvdjax.models.networks import Network
from bvdjax.reading.evaluate import Reader
from bvdjax.training import hosts, placement
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.ledger import Ledger
from bvdjax.training.ledger import Report as Report
from bvdjax.training.loop import Loop, Outcome, State
from bvdjax.training.schedule import mean_field_rate, paper_optimizer
from bvdjax.training.settings import Training

STRETCH = 1.5  # seconds on the device between looks at the clock, the progress bar and Ctrl-C
MASK_FROM = 0.75  # the subsample from which sharing the inputs repays the rows that it wastes


class Trainer:
    """All trials of one model. Building it checks the arguments, and runs nothing large."""

    def __init__(
        self,
        model: Any,
        x: np.ndarray,
        y: Any,
        training: Training,
        *,
        optimizer: optax.GradientTransformation | None = None,
        weights: Any = None,
        grid: Mapping[str, int] | None = None,
        augment: Any = None,
        penalty: Any = None,
        validation: Any = None,
        frozen: Any = None,
        back_off: bool | None = None,
    ) -> None:
        training = training.settled()
        # A built-in network's repr says all there is to know about it.
        self.network = " ".join(repr(model).split()) if isinstance(model, Network) else None
        mean_field = self.network is not None and model.parameterization == "mean_field"
        model = as_model(model)
        loss, self.x = examples.network_loss(training.loss), x
        self._sample = x[:2].astype(model.dtype) if x.dtype.kind == "f" else x[:2]
        variables = jax.eval_shape(model.init, jax.random.key(0), self._sample)
        self.tokens, _, self.outputs = examples.output_shape(model, variables, x)
        y, weights = examples.targets(y, weights, loss, len(x), self.tokens, self.outputs)
        y = y if y.dtype.kind == "i" else y.astype(np.float32)
        if training.learning_rate is None:
            rate = mean_field_rate(x, y, loss.name) if mean_field else 0.01
            training = training.replace(learning_rate=rate)
        self.draws = Draws(training, y, weights.astype(np.float32), self.outputs, grid)

        size = self.draws.size
        full_batch = training.batch_size >= size
        self.masked = full_batch and model.rowwise and training.subsample >= MASK_FROM
        if optimizer is None:
            steps = math.ceil(size / training.batch_size)
            optimizer = paper_optimizer(training, steps, model.rate_scale)
        elif not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError("optimizer must be an optax optimiser, such as optax.adam(1e-3).")
        rows = len(x) if self.masked else min(size, training.batch_size)
        optimizer = optax.with_extra_args_support(optimizer)
        self.loop = Loop(
            model, loss, optimizer, training, full_batch, rows, self.draws.constant_loss
        )

        # It runs once, so on a CPU optimising it would take longer than it saves.
        quick = {"xla_backend_optimization_level": 0} if devices.on_cpu() else None
        self._start = jax.jit(self.loop.start, compiler_options=quick)
        self._state = self._start.eval_shape(self.draws.key("init", 0), self._sample)
        self._subset = self.draws.subset(0, self.masked)
        self.cost = cost(model, variables, self._sample)
        self.mine = hosts.my_trials(self.draws.trials)
        self.layout = placement.layout(
            self.cost,
            state=nbytes((self._state, self._subset)),
            data=x.size * self._sample.itemsize,
            rows=rows,
            trials=len(self.mine),
            rowwise=model.rowwise,
            masked=self.masked,
        )
        self.model, self.training, self.optimizer = model, training, optimizer
        self.updates = training.epochs * math.ceil(size / training.batch_size)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
        per_row = self.cost.flops + 25 * self.cost.activations + 4000
        self.work = per_row * (len(x) if self.masked else size) * self.loop.passes * len(self.mine)
        self.outcome_bytes = nbytes(self._state.outcome) * self.draws.trials
        devices.require_host_memory(self.outcome_bytes)
        self._compiled: dict[placement.Layout, Any] = {}
        self._compiling, self._pass_seconds = threading.Lock(), math.inf

    @functools.cached_property
    def _first_state(self) -> State:
        return jax.device_get(self._start(self.draws.key("init", 0), self._sample))

    def initial(self, trial: int) -> State:
        if self.draws.index("init", trial) == 0:
            return self._first_state
        return jax.device_get(self._start(self.draws.key("init", trial), self._sample))

    def lowered(self, platform: str | None = None) -> Any:
        """The program that advances one chunk of trials on every local device."""
        loop = dataclasses.replace(self.loop, piece=self.layout.piece)
        chunk = self.layout.chunk * jax.local_device_count()
        state, subset = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((chunk, *a.shape), a.dtype), (self._state, self._subset)
        )
        x = jax.ShapeDtypeStruct(self.x.shape, self._sample.dtype)
        advance = sharding.over_devices(placement.over_trials(loop.advance), 2, 2)
        traced = advance.trace(state, subset, x, np.zeros(2, np.int32))
        return traced.lower(lowering_platforms=platform and (platform,))

    def compile(self) -> Any:
        """Safe to call ahead of time, from another thread."""
        with self._compiling:
            if self.layout not in self._compiled:
                busy = devices.on_cpu() and 2 * self.layout.threads > devices.cores()
                options = devices.ONE_CORE if busy else None
                self._compiled[self.layout] = self.lowered().compile(options)
            return self._compiled[self.layout]

    def prepare(self) -> None:
        """Compile all that `run` needs."""
        self._start.lower(self.draws.key("init", 0), self._sample).compile()
        self.compile()

    def check_model(self) -> None:
        first, last = self._first_state.variables, self.draws.trials - 1
        if not self.network:
            Reader(self.loop.model, jax.tree.map(lambda a: a[None], first), self.x[:8]).whole()
        if self.draws.index("init", last) and jax.tree.all(
            jax.tree.map(np.array_equal, first, self.initial(last).variables)
        ):
            raise ValueError(
                "The trials should start apart, but the model's init ignores its key. For NNX, "
                "pass from_nnx a function from nnx.Rngs to the module."
            )

    def run(self, checkpoints: Checkpoints, report: Callable[[Report], Any]) -> Outcome:
        """Train what is left of every trial. `report` hears the share that is done."""
        self.check_model()
        devices.float64_devices()  # fails now, not after training, if JAX was denied the host
        in_flight = self.layout.chunk * jax.local_device_count() * self.layout.threads
        in_flight = min(in_flight, len(self.mine)) + 1
        checkpoints.require(self.outcome_bytes + in_flight * nbytes(self._state))
        ledger = Ledger(self.mine, self._state, self.loop.passes, checkpoints, report)
        while len(ledger.outcomes) < len(self.mine):
            try:
                ledger.load()
                self._run_chunks(ledger)
            except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
                if not devices.out_of_memory(error):
                    raise
                if (smaller := self.layout.halved(self.loop.model.rowwise)) is None:
                    raise ValueError(
                        "One trial does not fit in the device's memory. Use a narrower network or "
                        "a smaller batch_size."
                    ) from error
                self.layout = smaller
        return hosts.pooled([ledger.outcomes[trial] for trial in self.mine], self.draws.trials)

    def _run_chunks(self, ledger: Ledger) -> None:
        chunks = ledger.chunks(self.layout.chunk * jax.local_device_count())
        if not chunks:
            return
        x = jax.device_put(self.x.astype(self._sample.dtype, copy=False), sharding.shardings()[1])
        stop = threading.Event()
        run_chunk = functools.partial(self._run_chunk, self.compile(), x, ledger, stop)
        with ThreadPoolExecutor(self.layout.threads) as pool:
            try:
                runs = [pool.submit(run_chunk, trials) for trials in chunks]
                for run in as_completed(runs):
                    run.result()
            finally:
                stop.set()

    def _run_chunk(
        self, advance: Any, x: jax.Array, ledger: Ledger, stop: threading.Event, trials: list[int]
    ) -> None:
        if stop.is_set():
            return
        try:
            done = ledger.passes[trials[0]]
            state, subset = self._placed(trials, ledger)
            while done < self.loop.passes and not stop.is_set():
                end, began = self._next_stop(done), time.monotonic()
                span = np.array([done, end], np.int32)
                state = jax.block_until_ready(advance(state, subset, x, span))
                self._pass_seconds, done = (time.monotonic() - began) / (end - done), end
                ledger.note(trials, state, done)
        except BaseException:
            stop.set()  # before this thread takes up the next chunk
            raise

    def _placed(self, trials: list[int], ledger: Ledger) -> tuple[State, Any]:
        """The trials' states and subsets on the devices. Copies of the last one fill the chunk."""
        parts = [
            (ledger.resumed.pop(t) or self.initial(t), self.draws.subset(t, self.masked))
            for t in trials
        ]
        parts += parts[-1:] * (self.layout.chunk * jax.local_device_count() - len(trials))
        stacked = jax.tree.map(lambda *a: np.stack(a), *parts)
        return jax.device_put(stacked, sharding.shardings()[0])

    def _next_stop(self, done: int) -> int:
        end = done + max(1, int(STRETCH / max(self._pass_seconds, 1e-6)))
        return min(end, self.loop.passes, *(e for e in self.loop.training.record if e > done))
