"""DETR's resizing and augmentation. Boxes are corners [n, 4] in pixels, and follow the image."""

import random

import numpy as np
from PIL import Image, ImageOps

# Sides in pixels, for the published short side of 800. They shrink and grow with it.
SCALES = range(480, 801, 32)
SCALES_BEFORE_CROP = (400, 500, 600)
CROP = (384, 600)


def augment(image: Image.Image, boxes: np.ndarray, size: int, longest: int) -> tuple[Image.Image, np.ndarray]:
    """A box that the crop misses comes back with no area."""

    def scaled(side: int) -> int:
        return max(round(side * size / 800), 1)

    if random.random() < 0.5:
        image, boxes = ImageOps.mirror(image), boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (image.width, 0) * 2
    if random.random() < 0.5:
        image, boxes = resize(image, boxes, scaled(random.choice(SCALES_BEFORE_CROP)), None)
        width, height = (random.randint(scaled(CROP[0]), min(side, scaled(CROP[1]))) for side in image.size)
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        boxes = (boxes - (left, top) * 2).clip(0, image.size * 2)
    return resize(image, boxes, scaled(random.choice(SCALES)), longest)


def resize(image: Image.Image, boxes: np.ndarray, size: int, longest: int | None) -> tuple[Image.Image, np.ndarray]:
    """To a short side of `size`, or less if the long side would pass `longest`."""
    short, long = sorted(image.size)
    if longest is not None and size * long / short > longest:
        size = max(round(longest * short / long), 1)
    if size == short:
        return image, boxes
    other = int(size * long / short)
    resized = image.resize((size, other) if image.width < image.height else (other, size), Image.Resampling.BILINEAR)
    return resized, boxes * ((resized.width / image.width, resized.height / image.height) * 2)
