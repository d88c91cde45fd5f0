"""The task `recall`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.configs import task_config
from mixmatrix.mixers.site import Site
from mixmatrix.registry.catalog import register_task
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.common.metrics import Sums
from mixmatrix.tasks.common.passes import pass_weight
from mixmatrix.tasks.common.transformer import Transformer
from mixmatrix.tasks.recall.data import Batch, RecallData
from mixmatrix.tasks.recall.graded import answers_of_each_grade, grades_of
from mixmatrix.tasks.recall.picture import draw_answers
from mixmatrix.tasks.recall.predictor import RecallPredictor
from mixmatrix.tasks.recall.probes import IGNORED
from mixmatrix.tasks.recall.settings import RecallSettings


@register_task("recall")
class Recall(Task):
    """Probes of recall, copying and state tracking on random tokens, which show where a mixer stops coping."""

    version = 2
    Settings, Data, Predictor = RecallSettings, RecallData, RecallPredictor
    presets = task_config("recall")["presets"]
    metric, higher_is_better = "accuracy", True

    def __init__(self, settings: RecallSettings, facts: Mapping[str, Any]) -> None:
        super().__init__(settings, facts)
        data, model, std = settings.data, settings.model, settings.model.init_std
        self.embedding = nn.Parameter(std * torch.randn(data.vocabulary, model.dim))  # also the output matrix
        self.positions = nn.Parameter(std * torch.randn(data.longest, model.dim)) if model.position_table else None
        self.dropout = nn.Dropout(model.dropout)
        site = Site(
            dim=model.dim,
            heads=model.heads,
            depth=model.depth,
            causal=True,
            max_len=data.longest,
            dropout=model.dropout,
            init_std=std,
            **model.site_fields,
        )
        self.decoder = Transformer(site, mlp_ratio=model.mlp_ratio, local_mixing=model.local_mixing)
        self.grades = grades_of(data)
        by_grade = [f"{count}_{number}" for number in range(len(self.grades)) for count in ("right", "asked")]
        self.metrics = Sums("right", "asked", "whole", "sequences", "nats", *by_grade)

    @classmethod
    def depends_on_pass_size(cls, settings: RecallSettings) -> bool:
        return False

    def forward(self, tokens: Tensor, asked: Tensor | None = None) -> Tensor:
        """Return logits [B, L, vocabulary], or [answers, vocabulary] at the places that a batch has as `asked`."""
        x = F.embedding(tokens, self.embedding)
        if self.positions is not None:
            x = x + self.positions[: tokens.shape[1]]
        x = self.decoder(self.dropout(x))
        return F.linear(x if asked is None else x.flatten(0, 1).index_select(0, asked), self.embedding).float()

    def loss(self, batch: Batch) -> Tensor:
        mean = F.cross_entropy(self(batch.tokens, batch.asked), batch.targets.flatten()[batch.asked])
        return mean * pass_weight(lambda each: len(each.asked))

    def evaluate(self, batch: Batch) -> None:
        tokens, targets, _ = batch
        asked = targets != IGNORED
        logits = self(tokens, batch.asked)
        right = targets.masked_scatter(asked, logits.argmax(1)) == targets
        by_grade = {}
        for number, counts in enumerate(answers_of_each_grade(self.settings.data, tokens, targets)):
            by_grade[f"right_{number}"] = (right & counts).sum(1)
            by_grade[f"asked_{number}"] = counts.sum(1)
        self.metrics.update(
            right=(right & asked).sum(1),
            asked=asked.sum(1),
            whole=right.all(1),
            sequences=asked.any(1),
            nats=F.cross_entropy(logits, targets[asked], reduction="none"),
            **by_grade,
        )

    def causal_model(self, batch: Batch) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        return self, batch[0]

    def scores(self) -> dict[str, float]:
        total = self.metrics.compute()
        by_grade = {
            grade.metric: float(total[f"right_{number}"] / total[f"asked_{number}"])
            for number, grade in enumerate(self.grades)
            if total[f"asked_{number}"]
        }
        return {
            "accuracy": float(total["right"] / total["asked"]),
            "whole_sequences": float(total["whole"] / total["sequences"]),
            "loss": float(total["nats"] / total["asked"]),
            **by_grade,
        }

    def preview(self, batch: Batch, folder: Path) -> None:
        tokens, targets, _ = batch
        answers = targets.masked_scatter(targets != IGNORED, self(tokens, batch.asked).argmax(1))
        draw_answers(tokens.cpu().numpy(), targets.cpu().numpy(), answers.cpu().numpy(), folder / "predictions.png")

    def no_weight_decay(self) -> set[str]:
        return {"positions"}
