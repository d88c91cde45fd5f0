"""Labelled images for the generator, and the images to generate."""

import random
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mixmatrix.errors import UsageError
from mixmatrix.extras import require
from mixmatrix.tasks.common.batches import Samples, Subset
from mixmatrix.tasks.common.denoising.autoencoder import load_autoencoder, sample_latent
from mixmatrix.tasks.common.denoising.pretrained import device_for_caches
from mixmatrix.tasks.common.denoising.samples import SeededSamples, from_bytes, seeded_for_tuning
from mixmatrix.tasks.common.denoising.task import Batch
from mixmatrix.tasks.common.readers.cache import digest
from mixmatrix.tasks.common.readers.holdout import hold_out_for_tuning
from mixmatrix.tasks.common.readers.labelled_images import LabelledImages, describe_labelled_images
from mixmatrix.tasks.data import DataInfo, TaskData
from mixmatrix.tasks.imagegen.pictures import Latents, Pictures
from mixmatrix.tasks.imagegen.reference import prepare_reference
from mixmatrix.tasks.imagegen.sample import small_digits
from mixmatrix.tasks.imagegen.settings import ImageGenSettings


class ImageGenData(TaskData):
    settings: ImageGenSettings
    describes_on_gpu = True

    @classmethod
    def describe(cls, settings: ImageGenSettings) -> DataInfo:
        """Describe the data. The scored split has an entry for each image to generate, with a held-out one's class."""
        require("diffusers", "generating images")
        model, score, device = settings.model, settings.score, device_for_caches(settings.train)
        autoencoder = load_autoencoder(model.autoencoder, device) if model.autoencoder else None
        if autoencoder and autoencoder.takes_clips:
            raise UsageError(f"{model.autoencoder} encodes clips; model.autoencoder needs one for images")
        model.check_patches(autoencoder.stride if autoencoder else 1)

        info = describe_labelled_images(settings.data, "small digits", small_digits)
        train_images = Pictures(cast(LabelledImages, info.splits["train"]), model.shape)
        scored_images = Pictures(cast(LabelledImages, info.splits[info.scored_split]), model.shape)
        reference = for_trial = prepare_reference(train_images, scored_images, score, device)
        if score.reference == "held_out":
            # Tuning must not look at the images that are scored, so its trials are compared with the training ones.
            trial_score = score.model_copy(update={"reference": "train"})
            for_trial = prepare_reference(train_images, scored_images, trial_score, device)

        train = Latents(train_images, autoencoder) if autoencoder else train_images
        held_out = Latents(scored_images, autoencoder) if autoencoder else scored_images
        facts = {"clip": [1, *train[0][0].shape[-3:]], "reference": reference.key, "reference_images": reference.images}
        autoencoder_fingerprint = autoencoder.fingerprint if autoencoder else None
        return replace(
            info,
            fingerprint=f"{info.fingerprint}-{digest(reference.key, autoencoder_fingerprint)}",
            splits={"train": train, info.scored_split: SeededSamples(held_out, score.samples)},
            facts={**info.facts, **facts},
            trial_facts={"reference": for_trial.key, "reference_images": for_trial.images},
            notes=[
                *info.notes,
                f"{score.metric} is between {score.samples:,} generated images and {reference.described}",
            ],
        )

    @classmethod
    def hold_out(cls, train: Samples) -> tuple[Samples, Samples]:
        assert isinstance(train, Pictures | Latents)
        kept, held_out = (Subset(train, np.flatnonzero(chosen)) for chosen in hold_out_for_tuning(train.groups))
        return kept, seeded_for_tuning(held_out)

    def transform(self, sample: tuple[Any, ...], training: bool) -> Batch:
        image, *rest = sample
        mirrored = training and self.settings.data.mirror and random.random() < 0.5
        if self.settings.model.autoencoder:
            return Batch(sample_latent(image[int(mirrored)], drawn=training), *rest)
        return Batch(from_bytes(image[None, ..., ::-1] if mirrored else image[None]), *rest)
