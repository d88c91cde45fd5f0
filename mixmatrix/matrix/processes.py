"""Run each piece of work in a process of its own, forked from a server that has the heavy imports loaded."""

import atexit
import contextlib
import faulthandler
import functools
import io
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from mixmatrix.errors import UsageError, one_line
from mixmatrix.matrix.events import STOPPED, Emit, Event, Outcome
from mixmatrix.matrix.stopping import SIGNALS, STOP, Stopped
from mixmatrix.registry import builtin

Key = TypeVar("Key")

# Imports only: after a threaded tensor operation in the server, its children would hang at their own.
PRELOAD = [
    "mixmatrix.matrix.training",
    "mixmatrix.matrix.preflight",
    "mixmatrix.matrix.work.attempt",
    "torch._dynamo",
    "matplotlib.backends.backend_agg",
    "PIL.JpegImagePlugin",
    "PIL.PngImagePlugin",
]
GRACE = 60  # seconds to finish a step and write a checkpoint
_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    # glibc would hand freed tensors back to the system, and touching fresh pages can cost more than the arithmetic.
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**28}:glibc.malloc.trim_threshold={2**31}",
}
# macOS's system libraries do not survive a fork.
_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


class Work(NamedTuple):
    function: Callable[[Emit], Outcome]
    log: Path  # takes all that the process prints
    limit: float | None = None  # seconds
    environment: Mapping[str, str] = {}


Handle = Callable[[int, Event], None]  # the index of the work, and what happened to it


@dataclass
class _Child:
    process: Any
    connection: Connection
    limit: float | None
    deadline: float  # for asking it to stop, and after that for killing it
    asked: str = ""  # why it is to stop


class Pool(Generic[Key]):
    """Each work gives its own events, and then one `Outcome`. No process outlives the pool, or its owner.

    A `nested` pool is that of a cell, whose processes are forked from it and stay in its group.
    """

    def __init__(self, nested: bool = False) -> None:
        self.nested = nested
        self.context: Any = multiprocessing.get_context("fork" if nested and _METHOD != "spawn" else _METHOD)
        self.children: dict[Key, _Child] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in list(self.children):
            self._end(key)

    def __len__(self) -> int:
        return len(self.children)

    def start(self, key: Key, work: Work) -> None:
        reader, writer = self.context.Pipe(duplex=False)
        environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
        arguments = (work, writer, environment | dict(work.environment), not self.nested)
        process = self.context.Process(target=_child, args=arguments)  # a daemon could have no workers
        with writer, _apart_from_the_caller():
            process.start()
            self.children[key] = _Child(process, reader, work.limit, time.monotonic() + (work.limit or math.inf))

    def events(self, timeout: float) -> Iterator[tuple[Key, Event]]:
        """The timeout is also for a process that has died while its loader workers still hold the pipe."""
        wait([child.connection for child in self.children.values()], timeout)
        for key, child in list(self.children.items()):
            event = _receive(child) or self._enforce_deadline(child)
            if isinstance(event, Outcome):
                self._end(key)
                if child.asked and event.status == "failed":
                    event = Outcome("failed", child.asked, stopped=True)
            if event is not None:
                yield key, event

    def ask_to_stop(self, reason: str) -> None:
        for child in self.children.values():
            _ask(child, reason, GRACE)

    def _enforce_deadline(self, child: _Child) -> Outcome | None:
        if time.monotonic() < child.deadline:
            return None
        if child.asked:
            return STOPPED
        assert child.limit is not None
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.process.pid, signal.SIGUSR1)
        reason = f"it ran past the time limit of {child.limit:g} s; its log shows where it was"
        _ask(child, reason, min(max(child.limit / 4, 2), GRACE))
        return None

    def _end(self, key: Key) -> None:
        child = self.children[key]
        if not self.nested:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
        child.process.kill()
        child.process.join()
        child.connection.close()
        del self.children[key]


def start_server(tasks: Sequence[str], modules: Sequence[str] = PRELOAD) -> None:
    if _METHOD == "forkserver":
        forkserver.set_forkserver_preload([*modules, *(builtin.TASKS[task] for task in tasks if task in builtin.TASKS)])
        with _apart_from_the_caller():
            forkserver.ensure_running()


@atexit.register
def _end_server() -> None:
    """Left to itself it would outlive the command by the seconds that it takes to unload its libraries."""
    server = forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    with contextlib.suppress(ChildProcessError):
        if server and os.waitpid(server, os.WNOHANG)[0] == 0:
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)


def run_works(works: Sequence[Work], handle: Handle, jobs: int | None) -> None:
    """`jobs` at a time, or with None in this process."""
    if jobs is None:
        run_here(works, handle)
    else:
        run_in_processes(works, handle, jobs)


def run_in_processes(works: Sequence[Work], handle: Handle, jobs: int) -> None:
    waiting = deque(enumerate(works))
    with Pool[int]() as pool:
        while waiting or pool:
            while waiting and len(pool) < jobs:
                pool.start(*waiting.popleft())
            for index, event in pool.events(timeout=1):
                handle(index, event)


def run_here(works: Sequence[Work], handle: Handle) -> None:
    """The same in this process, where a debugger works. An exception is recorded, and then raised."""
    for index, work in enumerate(works):
        try:
            outcome = work.function(functools.partial(handle, index))
        except Exception as error:
            work.log.write_text(traceback.format_exc())
            handle(index, failure(error))
            raise
        handle(index, outcome)


def failure(error: BaseException) -> Outcome:
    if isinstance(error, UsageError):
        return Outcome("failed", str(error), bad_usage=True)
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    users = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({Path(users[-1].filename).name}, line {users[-1].lineno})" if users else ""
    return Outcome("failed", one_line(error) + place)


@contextlib.contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """A process started in here does not rerun the user's script, import from the working folder or see Ctrl-C."""
    main, added = sys.modules["__main__"], {key: value for key, value in _ENVIRONMENT.items() if key not in os.environ}
    sys.modules["__main__"] = types.ModuleType("__main__")
    os.environ.update(added)
    resource_tracker.ensure_running()  # first, since it unblocks signals
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        for key in added:
            del os.environ[key]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ask(child: _Child, reason: str, grace: float) -> None:
    if not child.asked:
        child.asked, child.deadline = reason, time.monotonic() + grace
        child.process.terminate()


def _receive(child: _Child) -> Event | None:
    alive = child.process.is_alive()
    try:
        if child.connection.poll():
            return child.connection.recv()
        if alive:
            return None
    except (EOFError, OSError):
        child.process.join(5)
    code = child.process.exitcode or 0
    if code >= 0:
        return Outcome("failed", f"its process ended without a result, with exit status {code}")
    hint = ", most often for lack of memory" if code == -signal.SIGKILL else ""
    return Outcome("failed", f"its process was ended by {signal.Signals(-code).name}{hint}")


class _Log(io.FileIO):
    """Unbuffered, so that it survives a crash. A full disk loses lines, and not the cell that printed them."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(data)
        return len(data)


def _child(work: Work, connection: Connection, environment: dict[str, str], leads: bool) -> None:
    """One that `leads` has a process group of its own, by which all that it starts can be ended."""
    if leads:
        os.setpgid(0, 0)
    os.environ.clear()  # the server has the environment of its own start
    os.environ.update(environment)
    with work.log.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = io.TextIOWrapper(_Log(2, "w", closefd=False), errors="replace", write_through=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    sending = threading.Lock()

    def emit(event: Event) -> None:
        with sending:
            connection.send(event)

    STOP.asked = STOP.deferred = False
    threading.Thread(target=_end_with_the_parent, args=(leads,), daemon=True).start()
    threading.Thread(target=STOP.await_signal, args=(lambda: emit(STOPPED),), daemon=True).start()
    try:
        outcome = work.function(emit)
    except Stopped:
        outcome = STOPPED
    except BaseException as error:
        traceback.print_exc()
        outcome = failure(error)
    emit(outcome)


def _end_with_the_parent(leads: bool) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(-os.getpid() if leads else os.getpid(), signal.SIGKILL)
