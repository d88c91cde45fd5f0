"""The task `coco`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mixmatrix.configs import task_config
from mixmatrix.registry.catalog import register_task
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.coco.batch import Batch, padded, unpadded
from mixmatrix.tasks.coco.data import CocoData, categories_by_label
from mixmatrix.tasks.coco.evaluator import CocoAP
from mixmatrix.tasks.coco.mmdet_detector import MMDetector
from mixmatrix.tasks.coco.model import DETR
from mixmatrix.tasks.coco.picture import draw_boxes
from mixmatrix.tasks.coco.predictor import Detector
from mixmatrix.tasks.coco.pretrained import load_backbone, load_detr
from mixmatrix.tasks.coco.settings import CocoSettings
from mixmatrix.tasks.common.passes import of_each_pass


@register_task("coco")
class ObjectDetection(Task):
    """Object detection with DETR."""

    version = 2
    Settings, Data, Predictor = CocoSettings, CocoData, Detector
    presets = task_config("coco")["presets"]
    mlp_setting = "model.mixer_mlp_ratio"
    metric, higher_is_better = "ap", True

    model: DETR | MMDetector
    metrics: CocoAP

    def __init__(self, settings: CocoSettings, facts: Mapping[str, Any]) -> None:
        super().__init__(settings, facts)
        model = settings.model
        categories = categories_by_label(facts, model.raw_ids)
        name_of = dict(zip(facts["category_ids"], facts["category_names"], strict=True))
        self.class_names = [name_of.get(category) for category in categories]
        self.metrics = CocoAP(categories, facts.get("given_category_ids", ()))

        detector = MMDetector if model.mmdet else DETR
        self.model = detector(model, len(categories), settings.recipe.class_weight)

    @classmethod
    def depends_on_pass_size(cls, settings: CocoSettings) -> bool:
        """A backbone that starts trained has frozen statistics. A user's MMDetection config may hold any layer."""
        return isinstance(settings.model.mmdet, str) or not settings.model.starts_trained

    def load_pretrained(self) -> None:
        model = self.settings.model
        if isinstance(self.model, DETR) and model.pretrained:
            load_detr(self.model, model.pretrained, self.class_names, model.inherit_attention)
        elif isinstance(self.model, DETR) and model.backbone_weights:
            load_backbone(self.model.backbone, model.backbone_weights)

    def loss(self, batch: Batch) -> Tensor:
        """The backbone sees the padding, so a pass is padded as its whole batch would be."""
        sizes = {size for sizes in of_each_pass(lambda each: each.sizes) for size in sizes}
        if len(sizes) > 1:
            heights, widths = zip(*sizes, strict=True)
            batch = padded(batch, max(heights), max(widths))
        return self.model.loss(batch)

    def evaluate(self, batch: Batch) -> None:
        """No image is padded, so its boxes do not depend on its neighbours, and are those that `predict` gives."""
        for part in unpadded(batch):
            self.metrics.update(self.model.detect(part), part.truths)

    def lr_scale(self, parameter: str) -> float:
        in_backbone = parameter.startswith(("model.backbone.", "model.detector.backbone."))
        return self.settings.recipe.backbone_lr if in_backbone else 1

    def preview(self, batch: Batch, folder: Path) -> None:
        (folder / "results.json").write_text(json.dumps(self.metrics.results()))
        draw_boxes(batch, self.model.detect(batch), self.class_names, folder / "predictions.png")
