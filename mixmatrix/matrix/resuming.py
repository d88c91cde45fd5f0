"""The checkpoint from which a cell that was cut off goes on.

No random state is saved, since every step and sample seeds its own. So a resumed cell ends where an unbroken one does.
"""

import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import CheckpointIO

from mixmatrix.errors import UsageError, one_line
from mixmatrix.matrix.distributed import Ranks
from mixmatrix.matrix.events import Emit, Notice
from mixmatrix.matrix.patience import is_disk_full
from mixmatrix.matrix.stopping import STOP, Stopped
from mixmatrix.matrix.work.folder import save_whole

FORMAT = 1


class Resumption(CheckpointIO):
    """Lightning's own checkpoint with a format version, written whole and read with `weights_only`."""

    def __init__(self, path: Path, passes: int, emit: Emit) -> None:
        self.path, self.passes, self.emit, self.warned = path, passes, emit, False
        self.saved = self._read() if path.exists() else None
        self.step: int = self.saved["global_step"] if self.saved else 0

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            save_whole(self.path, checkpoint | {"format": FORMAT})
        except OSError as error:
            if not is_disk_full(error):
                raise
            if not self.warned:
                self.emit(Notice("the disk is full, so it trains on without a new checkpoint"))
            self.warned = True

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Its passes are counted anew, since the devices that share them may be more or fewer than before."""
        saved, self.saved, done = self.saved, None, self.step * self.passes
        assert saved is not None
        for scope in ("total", "current"):
            counts = saved["loops"]["fit_loop"]["epoch_loop.batch_progress"][scope]
            counts.update(ready=done, started=done, processed=done, completed=done - 1)
        return saved

    def remove_checkpoint(self, path: Any) -> None:
        self.path.unlink(missing_ok=True)

    def _read(self) -> dict[str, Any] | None:
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:
            self.emit(Notice(f"its checkpoint cannot be read ({one_line(error)[:200]}), so it starts again"))
            return None
        if saved["format"] > FORMAT:
            raise UsageError(f"{self.path} was written by a later mixmatrix; upgrade this one")
        return saved


class Saver(Checkpoint):
    """Saves between steps: at intervals, when asked to stop, and one step before each validation and the end.

    So while a model is being scored nothing is left to save, and it can be stopped at once.
    """

    def __init__(self, path: Path, ranks: Ranks, steps: int, validate_every: int, passes: int) -> None:
        self.path, self.ranks, self.steps, self.validate_every, self.passes = path, ranks, steps, validate_every, passes
        self.saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        STOP.deferred = True

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % self.passes == 0:
            self._between_steps(trainer, may_save=not self._is_scored(trainer.global_step))

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        STOP.deferred = False
        if STOP.asked:
            raise Stopped

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.state.fn == "fit" and trainer.global_step < self.steps:
            self._between_steps(trainer, may_save=True)

    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        STOP.deferred = False

    def _is_scored(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.steps

    def _between_steps(self, trainer: Trainer, may_save: bool) -> None:
        overdue = time.monotonic() - self.saved_at > self.ranks.train.checkpoint_seconds
        stop, due = self.ranks.mean([STOP.asked, overdue])
        if may_save and (stop or due or self._is_scored(trainer.global_step + 1)):
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if stop:
            raise Stopped
