"""Stops a run between two steps, when its state is consistent and can be saved, and at the same step everywhere."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType

import jax
import numpy as np

from maxtrn.errors import EXIT_STOPPED, TrainingError
from maxtrn.hardware import processes
from maxtrn.hardware.error_reports import PeerError
from maxtrn.hardware.signals import SAME_PRESS_SECONDS, Handler, handling
from maxtrn.parallel.layout import Layout
from maxtrn.training.run.run import Run

# Slurm sends SIGUSR1 shortly before a time limit, so it is treated as SIGTERM.
_TERMINATING = (signal.SIGTERM, signal.SIGUSR1)
_FAILURE = 100  # Travels in place of a signal's number, and outranks them all.
_MESSAGE_BYTES = 1000  # How much of a failure's message the other processes are told.


class DeferredSignals:
    """Notes Ctrl-C and SIGTERM in this process, in place of acting on them.

    Args:
        save: Ends the loop and saves. It is called for a SIGTERM that arrives while signals are `released`.

    Attributes:
        received: The signal that asked the run to stop, or 0. SIGTERM outranks SIGINT.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.received = 0
        self._save = save
        self._first_at = 0.0
        self._replaced: list[dict[int, Handler]] = []  # For each `deferred` block that is open.

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Only notes signals in this block. A second Ctrl-C still raises `KeyboardInterrupt`."""
        with handling(dict.fromkeys((signal.SIGINT, *_TERMINATING), self._note)) as previous:
            self._replaced.append(previous)
            try:
                yield
            finally:
                self._replaced.pop()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Lets the body of a user's loop run: Ctrl-C acts as it did before, and SIGTERM saves and exits.

        Inside two `deferred` blocks, as under `Trainer.fit()`, there is no such body, and signals stay deferred.
        """

        def terminate(number: int, frame: FrameType | None) -> None:
            self.received = signal.SIGTERM
            self._save()
            raise SystemExit(EXIT_STOPPED)

        is_users_loop = len(self._replaced) == 1
        with handling(self._replaced[0] | dict.fromkeys(_TERMINATING, terminate) if is_users_loop else {}):
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self._first_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > SAME_PRESS_SECONDS:
            raise KeyboardInterrupt
        is_terminating = number in _TERMINATING or self.received == signal.SIGTERM
        self.received = signal.SIGTERM if is_terminating else number


class StopRequest:
    """Whether any process has asked the run to stop: by a signal or a failure, which pause it, or by `ask`.

    All processes must stop at the same step, but an exchange before each step would make them wait for each other. So
    each passes its own request into the step, whose outputs hold the greatest. If there is one, the step cancels its
    own update. The run thus stops where it stood when the request was made, at the price of one wasted step.

    Attributes:
        signals: This process's own signals.
        signal: The signal that all the processes have agreed to stop for, or 0. A failure counts as one.
    """

    def __init__(self, run: Run, signals: DeferredSignals) -> None:
        self.signals = signals
        self.signal = 0
        self._run = run
        self._is_asked = False
        self._failure: TrainingError | None = None
        self._placed: dict[tuple[int, bool], jax.Array] = {}  # Each value of `_own`, on the devices.

    def reset(self) -> None:
        """Forgets the requests of an earlier loop."""
        self.signals.received = 0
        self.signal = 0
        self._is_asked = False
        self._failure = None

    @property
    def has_failed(self) -> bool:
        """Whether the processes have agreed to stop because one of them has failed."""
        return self.signal == _FAILURE

    @contextlib.contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """Takes a `TrainingError` in this block for a request to stop. The block must leave the state sound."""
        try:
            yield
        except TrainingError as error:
            self._failure = self._failure or error

    def raise_any_failure(self) -> None:
        """Raises the error that was deferred, once the run is saved. Every process raises it, so all must call this."""
        if not self.has_failed:
            return
        own = str(self._failure or "").encode(errors="replace")[:_MESSAGE_BYTES]
        messages = processes.gather(*own.ljust(_MESSAGE_BYTES, b"\0")).astype(np.uint8)
        process = messages[:, 0].argmax()
        message = messages[process].tobytes().rstrip(b"\0").decode(errors="ignore")
        raise self._failure or PeerError(f"Process {process} failed: {message}")

    def ask(self) -> None:
        """Asks for the run to end, as if the present step were its last."""
        self._is_asked = True

    def poll(self) -> bool:
        """Returns whether a signal has stopped the run, as far as is known without waiting for another process."""
        return self.exchange() if jax.process_count() == 1 else bool(self.signal)

    def exchange(self) -> bool:
        """Waits for every process's request, and returns whether a signal has stopped the run. All must call it."""
        self.accept(processes.gather(*self._own).max(0))
        return bool(self.signal)

    def step_arguments(self) -> dict[str, jax.Array]:
        """Returns the keyword arguments that carry this process's request into the step. A lone process needs none."""
        if jax.process_count() == 1:
            return {}
        own = self._own
        if own not in self._placed:
            like = abstract_stop_requests(self._run.setup.layout)
            self._placed[own] = jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.array([own], "f4"))
        return {"stop_requests": self._placed[own]}

    def accept(self, greatest: np.ndarray) -> None:
        """Acts on the greatest of the processes' requests, which is a pair: the signal, and whether one has asked."""
        number, is_asked = greatest
        self.signal = int(number)  # SIGTERM has the greater number, and so outranks SIGINT.
        self._run.progress.stopped |= bool(is_asked)

    @property
    def _own(self) -> tuple[int, bool]:
        return _FAILURE if self._failure else self.signals.received, self._is_asked


def abstract_step_arguments(layout: Layout) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of what `StopRequest.step_arguments` returns."""
    return {"stop_requests": abstract_stop_requests(layout)} if jax.process_count() > 1 else {}


def abstract_stop_requests(layout: Layout) -> jax.ShapeDtypeStruct:
    """Returns the shape of the step's `stop_requests`: a row for each device, in fp32 since Neuron reduces no ints."""
    by_device = layout.sharding([tuple(layout.mesh.axis_names)])
    return jax.ShapeDtypeStruct((layout.mesh.size, 2), np.float32, sharding=by_device)
