"""How a cell's process takes SIGTERM: at once if it has nothing to save, and otherwise after its next checkpoint."""

import signal
from collections.abc import Callable

# Blocked in a cell and all that it starts, so that one sent to a whole group kills no loader in the middle of a step.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class Stopped(Exception):
    """The work was asked to stop, and has saved what it could."""


class StopRequest:
    asked = False
    deferred = False  # the work will look at `asked` soon

    def await_signal(self, stop_now: Callable[[], None]) -> None:
        while True:
            signal.sigwait([signal.SIGTERM])
            self.asked = True
            if not self.deferred:
                stop_now()


STOP = StopRequest()
