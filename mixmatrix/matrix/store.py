"""The MLflow store: where it is, and its experiments."""

import functools
import gc
import hashlib
import json
import logging
import os
import re
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from mixmatrix.errors import UsageError, one_line, unknown, without_credentials
from mixmatrix.matrix.patience import LONGEST_WAIT, Result, patiently
from mixmatrix.matrix.progress import say

DEFAULT_FOLDER = "mixmatrix-runs"
HOST, USUAL_PORT = "127.0.0.1", 5000  # of `mixmatrix ui`
USUAL_SERVER = f"http://{HOST}:{USUAL_PORT}"
LAST_RUN, LAST_BENCH = "mixmatrix.last_run", "mixmatrix.last_bench"  # tags of experiments that hold one
_SQLITE = "sqlite:///"


class Store:
    """A folder with `mlflow.db` and the artifacts, or any MLflow tracking URI. Nothing is made until a run starts."""

    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self.given = os.fspath(location) if location else None
        place = self.given or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_FOLDER
        self.database: Path | None = None
        if place.startswith(_SQLITE):
            self.database = Path(place.removeprefix(_SQLITE)).resolve()
        elif "://" not in place and not place.startswith("file:") and place != "databricks":
            path = Path(place).expanduser().resolve()
            self.database = path if path.suffix == ".db" and not path.is_dir() else path / "mlflow.db"
        if self.database and any(parent.is_file() for parent in self.database.parents):
            raise UsageError(f"the store {place} is a file; give a folder or an MLflow tracking URI")
        if self.database and (mark := re.search(r"[?%]", str(self.database))):
            raise UsageError(f"MLflow cannot open a store whose path has {mark[0]!r} in it: {self.database.parent}")
        self.uri = f"{_SQLITE}{self.database}" if self.database else place
        self.longest_wait: float = LONGEST_WAIT

    def __str__(self) -> str:
        return str(self.database.parent) if self.database else without_credentials(self.uri)

    @property
    def is_shared(self) -> bool:
        """With machines that cannot see its work folder."""
        return self.database is None

    @property
    def work(self) -> Path:
        """Where unfinished cells keep their checkpoints."""
        if self.database:
            return self.database.parent / "unfinished"
        root = os.environ.get("MIXMATRIX_WORK") or Path(platformdirs.user_state_dir("mixmatrix"), "work")
        return Path(root).expanduser().resolve() / hashlib.sha256(str(self).rstrip("/").encode()).hexdigest()[:16]

    @functools.cached_property
    def client(self) -> Any:
        """Once the store has answered, each call waits out a full disk or a server that is away."""
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own would go on for minutes, in silence
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # which shows the password
        with self._opening():
            if self.database and not self.database.exists():
                _create(self.database)
            client = MlflowClient(self.uri)
            client.search_experiments(max_results=1)
        return _Patient(client, self)

    def patiently(self, action: Callable[[], Result]) -> Result:
        return patiently(action, f"the store {self}", say, self.longest_wait)

    @contextmanager
    def impatient(self) -> Iterator[None]:
        before, self.longest_wait = self.longest_wait, 0
        try:
            yield
        finally:
            self.longest_wait = before

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.work.mkdir(parents=True, exist_ok=True)
        with FileLock(self.work / "id.lock"):
            yield

    def matrix_ids(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.experiments()]

    def experiments(self, tag: str = LAST_RUN) -> list[Any]:
        """Those that hold a matrix, or a benchmark, the one that ran last first."""
        if self.database and not self.database.exists():
            return []
        ours = [found for found in _every_page(self.client.search_experiments) if tag in found.tags]
        return sorted(ours, key=lambda experiment: float(experiment.tags[tag]), reverse=True)

    def experiment(self, name: str | None) -> Any:
        experiments = {experiment.name: experiment for experiment in self.experiments()}
        if not experiments:
            raise UsageError(f"there are no runs in {self}; start some with `mixmatrix run`, or name another --store")
        if name is not None and name not in experiments:
            raise UsageError(unknown("matrix", name, experiments))
        return experiments[name or next(iter(experiments))]

    def begin(self, name: str) -> str:
        """The id of the experiment of this name, which becomes the latest matrix."""
        experiment_id = self.experiment_id(name)
        self.client.set_experiment_tag(experiment_id, LAST_RUN, time.time())
        return experiment_id

    def experiment_id(self, name: str) -> str:
        """The experiment is made if need be."""
        client = self.client
        with self._opening():
            if (experiment := client.get_experiment_by_name(name)) is None:
                # Without a location MLflow would write to ./mlruns, wherever the command happens to run.
                artifacts = (self.database.parent / "artifacts").as_uri() if self.database else None
                try:
                    experiment = client.get_experiment(client.create_experiment(name, artifacts))
                except UsageError:  # unless a command on another machine has just made it
                    if (experiment := client.get_experiment_by_name(name)) is None:
                        raise
            if experiment.lifecycle_stage != "active":
                raise UsageError(f"the experiment {name!r} was deleted in MLflow; restore it, or choose another --name")
        return experiment.experiment_id

    def runs(self, experiment_ids: Sequence[str], condition: str = "") -> list[Any]:
        if not experiment_ids:
            return []
        order = ["attributes.start_time ASC"]
        search = functools.partial(self.client.search_runs, list(experiment_ids), condition, order_by=order)
        with without_collection():
            return list(_every_page(search))

    def histories(self, run_ids: Sequence[str], metric: str) -> dict[str, dict[int, float]]:
        """Each run's values by step. A local database is read directly: the client would take a query for each run."""
        if self.database is None:
            return {run: {p.step: p.value for p in self.client.get_metric_history(run, metric)} for run in run_ids}
        found: dict[str, dict[int, float]] = {run: {} for run in run_ids}
        query = (
            "SELECT run_uuid, step, value FROM metrics WHERE key = ? AND NOT is_nan "
            "AND run_uuid IN (SELECT value FROM json_each(?)) ORDER BY timestamp"
        )
        with closing(sqlite3.connect(f"{self.database.as_uri()}?mode=ro", uri=True, timeout=60)) as database:
            for run, step, value in database.execute(query, (metric, json.dumps(run_ids))):
                found[run][step] = value
        return found

    def artifact_folder(self, run_id: str) -> Path | None:
        return self.database and self.database.parent / "artifacts" / run_id / "artifacts"

    def artifact(self, run_id: str, name: str, scratch: Path) -> Path:
        """A run's file. A folder store is looked in first, since MLflow's recorded path is wrong once it has moved."""
        if (folder := self.artifact_folder(run_id)) and (folder / name).exists():
            return folder / name
        if folder and folder.is_dir():
            raise UsageError(f"the run {run_id} has no {name}")
        try:
            with self.impatient():
                return Path(self.client.download_artifacts(run_id, name, str(scratch)))
        except Exception as error:
            cause = without_credentials(one_line(error))
            raise UsageError(f"the run {run_id} has no {name} that can be read ({cause})") from None

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Locked, because two processes that create one SQLite schema or experiment collide."""
        try:
            if self.database is None:
                yield
            else:
                self.database.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(self.database.with_suffix(".lock")):
                    yield
        except UsageError:
            raise
        except Exception as error:
            cause = without_credentials(one_line(error))
            raise UsageError(
                f"the store {self} cannot be opened ({cause}); check it, or name another --store"
            ) from None


class _Patient:
    def __init__(self, client: Any, store: Store) -> None:
        self._client, self._store = client, store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        from mlflow.exceptions import MlflowException

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return self._store.patiently(lambda: getattr(self._client, name)(*args, **kwargs))
            except (MlflowException, OSError) as error:  # whose traceback could show a password
                cause = without_credentials(one_line(error))
                raise UsageError(f"the store {self._store} refused {name} ({cause})") from None

        return call


@contextmanager
def without_collection() -> Iterator[None]:
    """Reading a large store makes millions of objects, and the garbage collector would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _create(database: Path) -> None:
    """Under another name at first: MLflow cannot open a database whose making was cut off."""
    from mlflow import MlflowClient

    for stale in database.parent.glob(".mlflow-*.partial*"):
        stale.unlink()
    partial = database.with_name(f".mlflow-{uuid.uuid4().hex}.partial")
    MlflowClient(f"{_SQLITE}{partial}").search_experiments(max_results=1)
    partial.rename(database)


def _every_page(search: Callable[..., Any]) -> Iterator[Any]:
    """A search stops at 1,000 results without saying so."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
