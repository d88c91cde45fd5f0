"""`mixmatrix ui`: serve a store with MLflow's UI, and print the links that open on the comparison."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import IO, Any

from mixmatrix.bench.mlflow_runs import bench_links
from mixmatrix.console import say
from mixmatrix.errors import UsageError, without_credentials
from mixmatrix.matrix.store.connection import CARD_TAG, CARDS_OF, DEFAULT_PORT, HOST, LAST_BENCH, Store
from mixmatrix.matrix.store.liveness import close_dead_runs
from mixmatrix.report.mlflow_summary import Summary, delete_orphans

UPDATE_SECONDS = 2  # at least, between two looks at the store
UPDATE_SHARE = 0.1  # the most of the time that updating the summaries may take

_ACCEPT_A_LATER_SCHEMA = "from mixmatrix.matrix.store.sqlite import accept_a_later_schema\naccept_a_later_schema()"


def ui_command(location: str | None, name: str | None, port: int | None) -> int:
    """Serve the store until the user interrupts, and return the exit status."""
    # `name` may stand for a matrix, a benchmark, cards, or several of them. If it is none, `store.experiment` says so.
    store = Store(location)
    bench = next((experiment for experiment in store.experiments(LAST_BENCH) if name in (None, experiment.name)), None)
    cards = [each for each in store.all_experiments() if CARD_TAG in each.tags and name in (None, each.tags[CARDS_OF])]
    summary = None
    if not (bench or cards) or any(name in (None, experiment.name) for experiment in store.experiments()):
        summary = Summary(store, store.experiment(name))
        close_dead_runs(store)
        delete_orphans(store)
        summary.update(with_report=True)
    store.open()
    if store.uri.startswith(("http://", "https://")):  # a tracking server is its own UI
        _print_links(str(store), summary, bench, cards)
        return 0

    port = _free_port(port)
    say(f"Starting MLflow on {store} ...")
    if store.is_read_only:
        say("The store is read-only, so changes that you make in the UI are not kept.")
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as folder, tempfile.TemporaryFile("w+") as log:
        server = _start_server(store, port, folder, log)
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        try:
            while server.poll() is None and not _is_answering(port):
                time.sleep(0.2)
            if server.poll() is None:
                _print_links(f"http://{HOST}:{port}", summary, bench, cards)
                say("Press Ctrl-C to stop.")
                _update_summaries_while_serving(store, server)
        except KeyboardInterrupt:
            return 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()

        # The server has ended by itself.
        log.seek(0)
        say(f"{without_credentials(log.read()[-2000:])}\nerror: the MLflow server stopped")
        return 1


def _start_server(store: Store, port: int, empty_folder: str, log: IO[str]) -> subprocess.Popen[bytes]:
    """Start MLflow in an empty folder. It imports from its working folder, where a plugin may shadow a library."""
    # With one worker and no job runners, it takes a seventh of the memory and a third of the time to start.
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    environment = os.environ | {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    if store.has_later_schema:  # `sitecustomize` reaches both the server and the worker that the server starts
        Path(empty_folder, "sitecustomize.py").write_text(_ACCEPT_A_LATER_SCHEMA)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [empty_folder, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(command, env=environment, cwd=empty_folder, stdout=log, stderr=log, start_new_session=True)


def _update_summaries_while_serving(store: Store, server: subprocess.Popen[bytes]) -> None:
    """Keep every matrix's summary in step with its runs, which the user may delete or restore in the UI."""
    updated_for = None
    pause: float = UPDATE_SECONDS
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(pause)
            return
        last_write = store.last_write()
        if last_write is not None and last_write == updated_for:
            pause = UPDATE_SECONDS
            continue

        started = time.monotonic()
        try:
            delete_orphans(store)
            for experiment in store.experiments():
                Summary(store, experiment).update(with_report=True)
        except UsageError as error:
            say(f"warning: the summaries could not be updated: {error}")
        updated_for = last_write
        pause = max((time.monotonic() - started) / UPDATE_SHARE, UPDATE_SECONDS)


def _print_links(server: str, summary: Summary | None, bench: Any, cards: list[Any]) -> None:
    """Print the links to a matrix's summary, to a benchmark's experiment and to the latest card, if there are any."""
    links: dict[str, str] = {}
    if summary:
        links |= {title: f"{server.rstrip('/')}/{link}" for title, link in summary.links.items()}
    if cards:
        links["card"] = f"{server.rstrip('/')}/{cards[0].tags[CARD_TAG]}"
    if bench:
        links |= bench_links(server, bench)
    for title, link in links.items():
        print(f"{title + ':':8}{link}", flush=True)


def _free_port(requested: int | None) -> int:
    """Return the requested port if it is free. Without a request, try the default and then any port."""
    candidates = [requested] if requested else [DEFAULT_PORT, 0]
    for port in candidates:
        with contextlib.suppress(OSError), socket.create_server((HOST, port)) as listener:
            return listener.getsockname()[1]
    raise UsageError(f"port {requested} is in use or not allowed; choose another, or leave out --port")


def _is_answering(port: int) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(f"http://{HOST}:{port}/health", timeout=5):
            return True
    except OSError:
        return False
