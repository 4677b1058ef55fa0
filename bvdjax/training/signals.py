"""Being told to stop by a scheduler, as Slurm and Colab do."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Within this context SIGTERM raises `KeyboardInterrupt`, and so saves what Ctrl-C saves.

    It replaces the handler with which `jax.distributed.initialize` swallows the signal. Outside the
    main thread, where Python delivers no signals, it does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
