"""Open an MLflow store, and find its experiments, runs and artifacts."""

import functools
import gc
import hashlib
import itertools
import logging
import os
import re
import shlex
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from filelock import FileLock

from mixmatrix.console import say
from mixmatrix.errors import UsageError, one_line, unknown_name, without_credentials
from mixmatrix.matrix.store import sqlite, sqlite_reader
from mixmatrix.retries import LONGEST_WAIT, with_retries

T = TypeVar("T")

DEFAULT_FOLDER = "mixmatrix-runs"
CHECKPOINT_FILE, REPORT_FILE = "checkpoint.pt", "report.html"  # among a run's artifacts
HOST, DEFAULT_PORT = "127.0.0.1", 5000  # of `mixmatrix ui`
DEFAULT_SERVER = f"http://{HOST}:{DEFAULT_PORT}"
# An experiment that holds a matrix, or a benchmark, has one of these tags. Its value is the time of the last command.
LAST_RUN, LAST_BENCH = "mixmatrix.last_run", "mixmatrix.last_bench"
# An experiment that holds the cards of `diagnose` has the name of its matrix, and the link to its latest card.
CARDS_OF, CARD_TAG = "mixmatrix.cards_of", "mixmatrix.card"
BASELINE_TAG = "mixmatrix.baseline"  # of a matrix's experiment: the baseline of its last command


class Refused(UsageError):
    """The store answers, but will not do one thing that it was asked."""


class Store:
    """A folder with `mlflow.db` and the artifacts, or any MLflow tracking URI. Nothing is made until a run starts."""

    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self.given = os.fspath(location) if location else None
        place = self.given or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_FOLDER
        self.database = _database_at(place)  # None unless this is a folder store
        self.uri = f"{sqlite.SCHEME}{self.database}" if self.database else place
        self.longest_wait: float = LONGEST_WAIT
        self.has_later_schema = False  # known once the store has been opened

    def __str__(self) -> str:
        return str(self.database.parent) if self.database else without_credentials(self.uri)

    def flags(self, matrix: str) -> str:
        """Return the flags by which a command finds this store and one of its matrices."""
        store = ["--store", without_credentials(self.given)] if self.given else []
        return shlex.join(["--name", matrix, *store])

    @property
    def is_shared(self) -> bool:
        """Whether machines that cannot see the work folder may write to this store."""
        return self.database is None

    @property
    def is_read_only(self) -> bool:
        if self.database is None or not self.database.exists():
            return False
        return not (os.access(self.database, os.W_OK) and os.access(self.database.parent, os.W_OK))

    def last_write(self) -> int | None:
        """Return the time at which a folder store's database last changed. Of another store that is not known."""
        return os.stat(self.uri.removeprefix(sqlite.SCHEME)).st_mtime_ns if self.database else None

    def require_writable(self) -> None:
        if self.is_read_only:
            raise Refused(f"the store {self} is read-only; copy it, or name another --store")

    @property
    def work(self) -> Path:
        """The folder that holds the folders of unfinished cells."""
        if self.database:
            return self.database.parent / "unfinished"
        root = os.environ.get("MIXMATRIX_WORK") or Path(platformdirs.user_state_dir("mixmatrix"), "work")
        return Path(root).expanduser().resolve() / hashlib.sha256(str(self).rstrip("/").encode()).hexdigest()[:16]

    # Opening

    @functools.cached_property
    def client(self) -> Any:
        """An `MlflowClient` whose calls wait out a full disk or a server that is down. Other errors are `Refused`."""
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # MLflow would retry for minutes, in silence
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # the URL would show a password
        with self._opening():
            if self.database:
                self.uri = f"{sqlite.SCHEME}{self._open_database(self.database)}"
            client = MlflowClient(self.uri)
            client.search_experiments(max_results=1)  # a store that never answers fails now, without any waiting
        return _RetryingClient(client, self)

    def open(self) -> None:
        """Create, migrate or relocate the store now. Otherwise that waits for the first use of `client`."""
        _ = self.client

    def _open_database(self, database: Path) -> Path:
        """Create or migrate the database, and return the file that MLflow should open."""
        if not database.exists():
            sqlite.create(database)
            return database
        artifacts = database.parent / "artifacts"
        if self.is_read_only:  # MLflow writes to every database that it opens, so it is given a temporary copy
            self._scratch = tempfile.TemporaryDirectory(prefix="mixmatrix-")
            database = sqlite.copy_database(database, Path(self._scratch.name, database.name))
        self.has_later_schema = sqlite.migrate(database)
        if self.has_later_schema:
            sqlite.accept_a_later_schema()
        sqlite.relocate_artifacts(database, artifacts)
        return database

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Hold a folder store's lock, because two processes that create one schema or one experiment collide."""
        try:
            if self.database is None or self.is_read_only:
                yield
            else:
                self.database.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(self.database.with_suffix(".lock")):
                    yield
        except UsageError:
            raise
        except Exception as error:
            raise self._cannot_be_opened(error) from None

    def _read(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call a function of `sqlite_reader` on a folder store's database, as it stands at one moment."""
        database = Path(self.uri.removeprefix(sqlite.SCHEME))  # the copy, once a read-only store has been opened

        def attempt() -> T:
            # A reader that may write can roll back what a killed command has left half done.
            with sqlite.connect(database, "ro" if self.is_read_only else "rw") as connection:
                connection.execute("BEGIN")
                return read(connection, *arguments)

        try:
            return self.with_retries(attempt)
        except sqlite3.Error as error:
            raise self._cannot_be_opened(error) from None

    def _cannot_be_opened(self, error: Exception) -> UsageError:
        cause = without_credentials(one_line(error))
        return UsageError(f"the store {self} cannot be opened ({cause}); check it, or name another --store")

    def with_retries(self, action: Callable[[], T]) -> T:
        return with_retries(action, f"the store {self}", say, self.longest_wait)

    @contextmanager
    def without_retries(self) -> Iterator[None]:
        before = self.longest_wait
        self.longest_wait = 0
        try:
            yield
        finally:
            self.longest_wait = before

    # Experiments

    def experiments(self, tag: str = LAST_RUN) -> list[Any]:
        """Return the experiments that hold a matrix, or with `LAST_BENCH` a benchmark. The latest comes first."""
        tagged = [experiment for experiment in self.all_experiments() if tag in experiment.tags]
        return sorted(tagged, key=lambda experiment: float(experiment.tags[tag]), reverse=True)

    def all_experiments(self) -> list[Any]:
        if self.database is None:
            return list(_all_pages(self.client.search_experiments))
        return self._read(sqlite_reader.read_experiments) if self.database.exists() else []

    def experiment_with_id(self, experiment_id: str) -> Any:
        found = next((each for each in self.all_experiments() if each.experiment_id == experiment_id), None)
        return found or self.client.get_experiment(experiment_id)  # it may have been deleted

    def matrix_ids(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.experiments()]

    def experiment(self, name: str | None) -> Any:
        """Return the experiment of the matrix with this name, or with None that of the matrix that ran last."""
        experiments = {experiment.name: experiment for experiment in self.experiments()}
        if not experiments:
            raise UsageError(f"there are no runs in {self}; start some with `mixmatrix run`, or name another --store")
        if name is not None and name not in experiments:
            raise UsageError(unknown_name("matrix", name, experiments))
        return experiments[name or next(iter(experiments))]

    def begin_matrix(self, name: str) -> str:
        """Make the experiment with this name the latest matrix, and return its id."""
        experiment_id = self.get_or_create_experiment(name)
        self.client.set_experiment_tag(experiment_id, LAST_RUN, time.time())
        return experiment_id

    def get_or_create_experiment(self, name: str) -> str:
        """Return the experiment's id, once it is known that runs and files can be written to it."""
        self.require_writable()
        client = self.client
        with self._opening():
            experiment = client.get_experiment_by_name(name) or self._create_experiment(name)
        if experiment.lifecycle_stage != "active":
            raise UsageError(f"the experiment {name!r} was deleted in MLflow; restore it, or choose another --name")
        self._require_artifact_store(experiment)
        return experiment.experiment_id

    def derived_experiment(self, name: str, tag: str, value: str) -> Any:
        """Return the experiment that has this tag. If there is none, create one under `name`, or a name like it.

        It holds only what can be made again, so it is restored if it was deleted. In a read-only store it is made anew
        in the temporary copy of the database, with its files beside that copy.
        """
        if not self.is_read_only:
            for experiment in self.all_experiments():
                if experiment.tags.get(tag) == value:
                    return experiment

        from mlflow.entities import ViewType

        client = self.client
        with self._opening():
            experiments = list(_all_pages(functools.partial(client.search_experiments, ViewType.ALL)))
            temporary = Path(self._scratch.name, "artifacts").as_uri() if self.is_read_only else None
            for experiment in experiments:
                if experiment.tags.get(tag) == value and temporary in (None, experiment.artifact_location):
                    if experiment.lifecycle_stage != "active":
                        client.restore_experiment(experiment.experiment_id)
                    return experiment

            taken = {experiment.name for experiment in experiments}
            names = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
            name = next(candidate for candidate in names if candidate not in taken)
            experiment_id = client.create_experiment(name, temporary) if temporary else None
            experiment_id = experiment_id or self._create_experiment(name).experiment_id
            client.set_experiment_tag(experiment_id, tag, value)
        return client.get_experiment(experiment_id)

    def _create_experiment(self, name: str) -> Any:
        # Without a location, MLflow would write the artifacts to ./mlruns, wherever the command happens to run.
        artifacts = (self.database.parent / "artifacts").as_uri() if self.database else None
        tags = {sqlite.FILES_IN_THE_STORE: "true"} if self.database else None
        try:
            return self.client.get_experiment(self.client.create_experiment(name, artifacts, tags))
        except UsageError:
            experiment = self.client.get_experiment_by_name(name)  # a command elsewhere may have just created it
            if experiment is None:
                raise
            return experiment

    def _require_artifact_store(self, experiment: Any) -> None:
        """Find a missing library or credential now, and not after the first cell has trained."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        try:
            get_artifact_repository(experiment.artifact_location, tracking_uri=self.uri).list_artifacts("none")
        except Exception as error:
            where = without_credentials(experiment.artifact_location)
            cause = without_credentials(one_line(error))
            raise UsageError(f"the store keeps its files in {where}, which cannot be used here ({cause})") from None

    # Runs

    def runs(
        self, experiment_ids: Sequence[str], tags: Mapping[str, str] | None = None, status: str | None = None
    ) -> list[Any]:
        """Return the runs of these experiments, oldest first, or only those with these tags or MLflow's `status`."""
        if not experiment_ids:
            return []
        with without_garbage_collection():
            if self.database:
                return self._read(sqlite_reader.read_runs, experiment_ids, tags or {}, status)
            conditions = [f"tags.`{key}` = '{value}'" for key, value in (tags or {}).items()]
            if status:
                conditions.append(f"attributes.status = '{status}'")
            order = ["attributes.start_time ASC"]
            search = functools.partial(self.client.search_runs, list(experiment_ids), " and ".join(conditions))
            return list(_all_pages(functools.partial(search, order_by=order)))

    def histories(self, run_ids: Sequence[str], metric: str) -> dict[str, dict[int, float]]:
        """Return each run's values of a metric, by step."""
        if self.database:
            return self._read(sqlite_reader.read_histories, run_ids, metric)
        history = self.client.get_metric_history
        return {run: {point.step: point.value for point in history(run, metric)} for run in run_ids}

    def set_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        self.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in tags.items()])

    # Artifacts

    def log_artifacts(self, run_id: str, folder: Path) -> None:
        if self.database:  # a command that sees the store under another path may have relocated it meanwhile
            artifacts = self.database.parent / "artifacts"
            self.with_retries(functools.partial(sqlite.relocate_artifacts, self.database, artifacts))
        self.client.log_artifacts(run_id, str(folder))

    def artifact_folder(self, run_id: str) -> Path | None:
        """Return where a folder store keeps a run's files."""
        return self.database.parent / "artifacts" / run_id / "artifacts" if self.database else None

    def artifact(self, run_id: str, name: str, scratch: Path) -> Path:
        """Return one of a run's files. It is downloaded into `scratch`, unless it lies in a folder store."""
        folder = self.artifact_folder(run_id)
        if folder and (folder / name).exists():
            return folder / name
        if folder and folder.is_dir():
            hint = ", as when its matrix was packed without --weights" if name == CHECKPOINT_FILE else ""
            raise UsageError(f"the run {run_id} has no {name}{hint}")
        try:
            with self.without_retries():
                return Path(self.client.download_artifacts(run_id, name, str(scratch)))
        except Exception as error:
            cause = without_credentials(one_line(error))
            raise UsageError(f"the run {run_id} has no {name} that can be read ({cause})") from None


def _database_at(place: str) -> Path | None:
    """Return the SQLite file that a store's location stands for, or None if the location is another kind of URI."""
    if place.startswith(sqlite.SCHEME):
        database = Path(place.removeprefix(sqlite.SCHEME)).resolve()
    elif "://" in place or place.startswith("file:") or place == "databricks":
        return None
    else:
        path = Path(place).expanduser().resolve()
        database = path if path.suffix == ".db" and not path.is_dir() else path / "mlflow.db"
    if any(parent.is_file() for parent in database.parents):
        raise UsageError(f"the store {place} is a file; give a folder or an MLflow tracking URI")
    bad_character = re.search(r"[?%]", str(database))
    if bad_character:
        raise UsageError(f"MLflow cannot open a store whose path has {bad_character[0]!r} in it: {database.parent}")
    return database


class _RetryingClient:
    """Passes each method call on to an `MlflowClient`, through the store's retries."""

    def __init__(self, client: Any, store: Store) -> None:
        self._client, self._store = client, store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return self._store.with_retries(lambda: getattr(self._client, name)(*args, **kwargs))
            except UsageError:  # the store is down, and the wait has run out
                raise
            except Exception as error:  # its traceback is dropped, because that could show a password
                cause = without_credentials(one_line(error))[:300]
                raise Refused(f"the store {self._store} refused {name} ({cause})") from None

        return call


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Reading a large store makes millions of objects, and the garbage collector would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    """Yield every result of a search. MLflow returns at most 1,000 in one page."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
