"""Running the loop on the devices: in chunks that fit, and in stretches that can be saved."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

import jax
import numpy as np

from bvdjax import devices, sharding
from bvdjax.training.cpu_forms import with_cpu_forms
from bvdjax.training.ledger import Ledger
from bvdjax.training.loop import Loop
from bvdjax.training.placement import Layout
from bvdjax.training.programs import Program, shapes_of
from bvdjax.training.scopes import Scope
from bvdjax.training.state import Assignment, Numbers, Shared, State


class Stretch(NamedTuple):
    """A chunk of trials after some more passes."""

    states: State
    losses: np.ndarray  # each trial's in the last of those passes
    passes: int
    is_last: bool


class Engine:
    """Compiles and runs one `Loop`.

    Args:
        loop: What to run.
        layout: How to cut the work up. It is halved whenever the memory runs out.
        own: The shapes of one trial's state and assignment.
        shared: The shapes of the arrays that all trials use.
        stretch: Seconds that one call on the devices should last.
    """

    def __init__(
        self,
        loop: Loop,
        layout: Layout,
        own: tuple[State, Assignment],
        shared: Shared,
        stretch: float,
    ) -> None:
        self.loop, self.layout, self._own, self._shared = loop, layout, own, shared
        self._programs: dict[tuple[Layout, int, bool], Program] = {}
        self._tracing, self._stretch, self._pass_seconds = threading.Lock(), stretch, math.inf

    @property
    def capacity(self) -> int:
        """The trials in a whole chunk, over all local devices."""
        return self.layout.chunk * jax.local_device_count()

    def program(self, trials: int, numbers: Numbers) -> Program:
        """What advances a chunk of this many trials. Safe to call from any thread."""
        layout, count = self.layout, jax.local_device_count()
        size = math.ceil(trials / count) * count
        key = layout, size, numbers.max_step is None
        with self._tracing:
            if key not in self._programs:
                objective = dataclasses.replace(self.loop.objective, piece=layout.piece)
                advance = dataclasses.replace(self.loop, objective=objective).advance
                busy = devices.on_cpu() and 2 * layout.threads > devices.cores()
                self._programs[key] = Program(
                    with_cpu_forms(advance) if devices.on_cpu() else advance,
                    split=shapes_of(self._own, size),
                    copied=(self._shared, numbers, np.zeros(2, np.int32)),
                    options=devices.ONE_CORE if busy else None,
                )
            return self._programs[key]

    def shrinking[Result](self, action: Callable[[], Result]) -> Result:
        """Do `action`, again with a smaller layout whenever it runs out of memory."""
        while True:
            try:
                return action()
            except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
                smaller = self.layout.halved(self.loop.objective.rowwise)
                if smaller is None or not devices.out_of_memory(error):
                    raise
                self.layout = smaller

    def stretches(
        self,
        trials: Sequence[tuple[State, Assignment]],
        shared: Shared,
        numbers: Numbers,
        passes: int = 0,
    ) -> Iterator[Stretch]:
        """Train one chunk, whose trials have made this many passes, to its end."""
        program = self.program(len(trials), numbers)
        total = int(numbers.epochs) + self.loop.extra_passes
        repeats = -len(trials) % jax.local_device_count()  # so that the devices get equal shares
        filled = list(trials) + [trials[-1]] * repeats
        states, assignments = jax.device_put(
            jax.tree.map(lambda *leaves: np.stack(leaves), *filled), sharding.shardings()[0]
        )
        while passes < total:
            most = max(1, int(self._stretch / max(self._pass_seconds, 1e-6)))
            end = min(passes + most, total, *(int(e) for e in numbers.record if e > passes))
            began, span = time.monotonic(), np.array([passes, end], np.int32)
            states, losses, stopped = jax.block_until_ready(
                program(states, assignments, shared, numbers, span)
            )
            all_stopped = bool(np.asarray(stopped).all())
            if not all_stopped:
                self._pass_seconds = (time.monotonic() - began) / (end - passes)
            yield Stretch(
                states, np.asarray(losses)[: len(trials)], end, all_stopped or end == total
            )
            passes = total if all_stopped else end

    def train(
        self,
        ledger: Ledger,
        initial: Callable[[int], State],
        assignment: Callable[[int], Assignment],
        shared: Shared,
        numbers: Numbers,
    ) -> None:
        """Finish the ledger's trials. Under `numbers.strict`, give up when one of them diverges."""
        ledger.load()
        chunks, stop = ledger.chunks(self.capacity), threading.Event()
        for size in {len(chunk) for chunk in chunks}:
            self.program(size, numbers).compile()

        def is_over() -> bool:
            return stop.is_set() or bool(numbers.strict and ledger.diverged)

        def run_chunk(chunk: list[int]) -> None:
            if is_over():
                return
            states = (ledger.resumed.pop(t) if t in ledger.resumed else initial(t) for t in chunk)
            trials = list(zip(states, map(assignment, chunk)))
            for stretch in self.stretches(trials, shared, numbers, ledger.passes[chunk[0]]):
                passes = ledger.total if stretch.is_last else stretch.passes
                epoch = stretch.passes - self.loop.extra_passes
                ledger.note(chunk, stretch.states, passes, epoch, float(stretch.losses.mean()))
                if is_over():
                    return

        scope = Scope()

        def in_worker(chunk: list[int]) -> None:
            try:
                with scope.entered():
                    run_chunk(chunk)
            except BaseException:
                stop.set()  # before this thread takes up the next chunk
                raise

        with ThreadPoolExecutor(self.layout.threads) as pool:
            try:
                for run in as_completed([pool.submit(in_worker, chunk) for chunk in chunks]):
                    run.result()
            except KeyboardInterrupt:
                stop.set()
                ledger.checkpoints.flush()  # a kill may follow before the threads' epochs end
                raise
            finally:
                stop.set()
