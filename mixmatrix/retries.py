"""Try a write again while its failure may be temporary: a full disk, a locked database or a server that is down."""

import errno
import re
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from mixmatrix.errors import UsageError, one_line, without_credentials

T = TypeVar("T")

LONGEST_WAIT = 3600  # seconds
LONGEST_PAUSE = 10  # seconds between two tries
_TEMPORARY_MLFLOW_CODES = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")


def with_retries(
    action: Callable[[], T], target: str, notify: Callable[[str], None], longest_wait: float = LONGEST_WAIT
) -> T:
    """Call `action` until it succeeds, and return its result. An error that is not temporary is raised at once.

    Args:
        action: the write. It must be safe to repeat.
        target: the place that `action` writes to, as messages name it.
        notify: is given one message when the waiting begins.
        longest_wait: the seconds after which `UsageError` is raised.
    """
    started = time.monotonic()
    pause = 0.0
    while True:
        try:
            return action()
        except Exception as error:
            if not _is_temporary(error):
                raise
            cause = without_credentials(one_line(error))[:300]
            if time.monotonic() - started >= longest_wait:
                remedy = "free some disk space" if is_disk_full(error) else "make it available"
                raise UsageError(
                    f"{target} cannot be reached or written ({cause}); {remedy}, then run the same command"
                ) from None
            if pause == 0:
                notify(f"waiting for {target}, which cannot be reached or written ({cause})")
            pause = min(2 * pause + 0.5, LONGEST_PAUSE)
            time.sleep(pause)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and (error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error))


def _is_temporary(error: Exception) -> bool:
    if _is_refusal(error):
        return False
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR"))
    is_network_error = type(error).__module__.startswith(("requests.", "urllib3."))
    return is_disk_full(error) or is_network_error or getattr(error, "error_code", None) in _TEMPORARY_MLFLOW_CODES


def _is_refusal(error: Exception) -> bool:
    """Return whether a server answered with a 4xx status that waiting will not change."""
    # MLflow reports a proxy's own answer, such as 413, as an internal error with the status in its message.
    in_message = re.search(r"failed with error code (\d+)", str(error))
    response = getattr(error, "response", None)
    status = int(in_message[1]) if in_message else getattr(response, "status_code", 500)
    return 400 <= status < 500 and status not in (408, 429)
