"""Work for a worker process, which must be able to import it."""

import os
import time

from mixmatrix.matrix.events import Outcome


def hold_the_gpu(folder, emit):
    """Fails if another process holds the same GPUs."""
    gpus = os.environ["CUDA_VISIBLE_DEVICES"]
    (folder / gpus).touch(exist_ok=False)
    time.sleep(0.1)
    (folder / gpus).unlink()
    return Outcome("finished", hardware=gpus)
