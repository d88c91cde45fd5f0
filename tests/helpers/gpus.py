"""Work for a worker process, which must be able to import it."""

import os
import signal
import time

from mixmatrix.matrix.events import Outcome


def hold_the_gpu(folder, emit):
    """Fails if another process holds the same GPUs."""
    gpus = os.environ["CUDA_VISIBLE_DEVICES"]
    (folder / gpus).touch(exist_ok=False)
    time.sleep(0.1)
    (folder / gpus).unlink()
    return Outcome("finished", hardware=gpus)


class Misbehaves:
    """Raises, crashes or hangs as a GPU's kernel might, when it is taken for a truth value."""

    def __init__(self, how):
        self.how = how

    def __bool__(self):
        if self.how == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "hangs":
            time.sleep(600)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
