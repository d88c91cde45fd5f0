"""Run each piece of work in a process of its own, forked from a server that has the heavy imports loaded."""

import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from mixmatrix.errors import UsageError, one_line
from mixmatrix.matrix.events import Emit, Event, Outcome, Started
from mixmatrix.registry import builtin

# Imports only: after a threaded tensor operation in the server, its children would hang at their own.
PRELOAD = [
    "mixmatrix.matrix.training",
    "mixmatrix.matrix.preflight",
    "torch._dynamo",
    "matplotlib.backends.backend_agg",
    "PIL.JpegImagePlugin",
    "PIL.PngImagePlugin",
]
_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    # glibc would hand freed tensors back to the system, and touching fresh pages can cost more than the arithmetic.
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**28}:glibc.malloc.trim_threshold={2**31}",
}
# macOS's system libraries do not survive a fork.
_context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


class Work(NamedTuple):
    function: Callable[[Emit], Outcome]
    log: Path  # takes all that the process prints


Handle = Callable[[int, Event], None]  # the index of the work, and what happened to it


def start_server(tasks: Sequence[str], modules: Sequence[str] = PRELOAD) -> None:
    if _context.get_start_method() == "forkserver":
        _context.set_forkserver_preload([*modules, *(builtin.TASKS[task] for task in tasks if task in builtin.TASKS)])
        with _apart_from_the_caller():
            forkserver.ensure_running()


def run_works(works: Sequence[Work], handle: Handle, jobs: int | None) -> None:
    """`jobs` at a time, or with None in this process."""
    if jobs is None:
        run_here(works, handle)
    else:
        run_in_processes(works, handle, jobs)


def run_in_processes(works: Sequence[Work], handle: Handle, jobs: int) -> None:
    """Each work gets `Started`, its own events, and one `Outcome`. No process outlives this call."""
    waiting = deque(enumerate(works))
    running: dict[int, tuple[BaseProcess, Connection]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                index, work = waiting.popleft()
                handle(index, Started())
                running[index] = _start(work)
            # The timeout is for a process that has died while its loader workers still hold the pipe.
            wait([connection for _, connection in running.values()], timeout=1)
            for index, (process, connection) in list(running.items()):
                if (event := _receive(process, connection)) is not None:
                    if isinstance(event, Outcome):
                        _end(*running.pop(index))
                    handle(index, event)
    finally:
        for process, connection in running.values():
            _end(process, connection)


def run_here(works: Sequence[Work], handle: Handle) -> None:
    """The same in this process, where a debugger works. An exception is recorded, and then raised."""
    for index, work in enumerate(works):
        handle(index, Started())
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


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """A process started in here does not rerun the user's script, import from the working folder or see Ctrl-C."""
    main, added = sys.modules["__main__"], {key: value for key, value in _ENVIRONMENT.items() if key not in os.environ}
    sys.modules["__main__"] = types.ModuleType("__main__")
    os.environ.update(added)
    resource_tracker.ensure_running()  # first, since it unblocks signals
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        for key in added:
            del os.environ[key]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(work: Work) -> tuple[BaseProcess, Connection]:
    reader, writer = _context.Pipe(duplex=False)
    process = _context.Process(target=_child, args=(work, writer, dict(os.environ)))  # a daemon could have no workers
    with writer, _apart_from_the_caller():
        process.start()
    return process, reader


def _receive(process: BaseProcess, connection: Connection) -> Event | None:
    alive = process.is_alive()
    try:
        if connection.poll():
            return connection.recv()
        if alive:
            return None
    except (EOFError, OSError):
        process.join(5)
    code = process.exitcode or 0
    if code >= 0:
        return Outcome("failed", f"its process ended without a result, with exit status {code}")
    hint = ", most often for lack of memory" if code == -signal.SIGKILL else ""
    return Outcome("failed", f"its process was ended by {signal.Signals(-code).name}{hint}")


def _end(process: BaseProcess, connection: Connection) -> None:
    process.kill()
    process.join()
    connection.close()


def _child(work: Work, connection: Connection, environment: dict[str, str]) -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    os.environ.clear()  # the server has the environment of its own start
    os.environ.update(environment)
    with work.log.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr  # which is written line by line, and so survives a crash
    faulthandler.enable()
    try:
        outcome = work.function(connection.send)
    except BaseException as error:
        traceback.print_exc()
        outcome = failure(error)
    sys.stderr.flush()
    connection.send(outcome)


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
