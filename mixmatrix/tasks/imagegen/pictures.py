"""A split's images at the model's size, as pixels or as cached latents."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mixmatrix.tasks.cores import usable_cores
from mixmatrix.tasks.denoising.autoencoder import Autoencoder
from mixmatrix.tasks.denoising.pixels import fitted
from mixmatrix.tasks.denoising.rows import Rows, write_rows
from mixmatrix.tasks.reading.cache import cached, digest, with_progress
from mixmatrix.tasks.reading.labelled import LabelledImages

AT_ONCE = 128


@dataclass(frozen=True)
class Pictures:
    """uint8 [3, H, W], with the label."""

    images: LabelledImages
    shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image, label = self.images[index]
        return fitted(image, self.shape), label

    @property
    def key(self) -> str:
        return digest(self.images.hashes.tobytes(), self.shape)

    def batches(self, doing: str) -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(usable_cores()) as threads:
            for start in with_progress(range(0, len(self), AT_ONCE), f"{doing} {len(self):,} images"):
                samples = threads.map(self.__getitem__, range(len(self))[start : start + AT_ONCE])
                yield np.stack([pixels for pixels, _ in samples])


class Latents:
    """The posteriors of an image and of its mirror image, [2, 2, 1, C, h, w], with the label."""

    def __init__(self, pictures: Pictures, coder: Autoencoder) -> None:
        both_ways = (
            np.stack([coder.posterior(batch[:, None, ..., ::step]) for step in (1, -1)], axis=1)
            for batch in pictures.batches("encoding")
        )
        folder = cached("image-latents", (1, pictures.key, coder.fingerprint), lambda out: write_rows(out, both_ways))
        self.rows, self.labels = Rows(folder), pictures.images.labels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.rows[index], int(self.labels[index])
