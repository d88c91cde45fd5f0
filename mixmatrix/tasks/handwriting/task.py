"""The task `handwriting`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from torch import Tensor
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.text import CharErrorRate, WordErrorRate

from mixmatrix.configs import task_config
from mixmatrix.registry.catalog import register_task
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.common.callbacks import KeepBest, moving_average
from mixmatrix.tasks.common.passes import batch_randomness, of_each_pass
from mixmatrix.tasks.common.sharpness import SharpnessAware
from mixmatrix.tasks.common.transfers import sent
from mixmatrix.tasks.handwriting.data import Batch, HandwritingData
from mixmatrix.tasks.handwriting.direction import in_reading_order
from mixmatrix.tasks.handwriting.model import Recogniser, random_spans
from mixmatrix.tasks.handwriting.picture import draw_readings
from mixmatrix.tasks.handwriting.predictor import HandwritingPredictor
from mixmatrix.tasks.handwriting.settings import FRAME, HandwritingSettings
from mixmatrix.tasks.handwriting.transcripts import Alphabet, separate_punctuation

EMA_RAMP = 0.5  # the authors count two steps as one update

_CONFIG = task_config("handwriting")


@register_task("handwriting")
class HandwritingRecognition(Task):
    """Handwritten text recognition with HTR-VT."""

    version = 2
    Settings, Data, Predictor = HandwritingSettings, HandwritingData, HandwritingPredictor
    presets = _CONFIG["presets"]
    metric, higher_is_better = "cer", False

    metrics: MetricCollection

    def __init__(self, settings: HandwritingSettings, facts: Mapping[str, Any]) -> None:
        super().__init__(settings, facts)
        self.alphabet = Alphabet(facts["alphabet"])
        self.model = Recogniser(settings.model, len(self.alphabet), settings.data.lines)
        self.metrics = MetricCollection(
            {"cer": CharErrorRate(), "wer": WordErrorRate(), "loss": MeanMetric(nan_strategy="disable")},
            compute_groups=False,
        )
        self.sharpness = SharpnessAware(settings.train.sam)
        self.best = KeepBest()

    def loss(self, batch: Batch) -> Tensor:
        augment = self.settings.augment
        frames = batch.images.shape[2] // FRAME
        # The spans are drawn for the whole batch, so that all of its passes hide the same frames.
        longest = max([frames, *of_each_pass(lambda each: each.images.shape[2] // FRAME)])
        with batch_randomness():
            hidden = sent(random_spans(longest, augment.mask, augment.span)[:frames], batch.images.device)
        logits = self.model(batch.images, batch.frames, hidden)
        return self.alphabet.ctc_loss(logits, batch.frames, batch.texts).mean()

    def evaluate(self, batch: Batch) -> None:
        logits = self.model(batch.images, batch.frames)
        readings = self.alphabet.decode(logits, batch.frames)
        self.metrics["cer"].update(readings, batch.texts)
        read_words = [separate_punctuation(text) for text in readings]
        true_words = [separate_punctuation(text) for text in batch.texts]
        self.metrics["wer"].update(read_words, true_words)
        self.metrics["loss"].update(self.alphabet.ctc_loss(logits, batch.frames, batch.texts))

    def preview(self, batch: Batch, folder: Path) -> None:
        readings = self.alphabet.decode(self.model(batch.images, batch.frames), batch.frames)
        direction = self.facts.get("direction")
        truths = [in_reading_order(text, direction) for text in batch.texts]
        readings = [in_reading_order(text, direction) for text in readings]
        draw_readings(batch._replace(texts=truths), readings, folder / "predictions.png")

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        return self.sharpness.step(self, batch)

    def on_after_backward(self) -> None:
        self.sharpness.restore()

    def configure_callbacks(self) -> list[Callback]:
        train = self.settings.train
        averaging = [moving_average(train.ema, self.trainer.strategy.root_device, EMA_RAMP)] if train.ema else []
        return [self.best, *averaging] if train.keep_best else averaging
