"""Sample data in PASTIS's layout: simulated parcels whose crops differ in how they grow, and in nothing else.

All have the same leaves, and each parcel has its own soil, vigour and calendar, so no single date shows the class.
Clouds hide some dates, and weeds some spots, whose class then shows only in the rest of their parcel.
"""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from mixmatrix.tasks.earth.pastis import METADATA, STATISTICS, VOID, labels_file, series_file
from mixmatrix.tasks.earth.settings import FOLDS
from mixmatrix.tasks.reading.cache import cached

VERSION = 1
PATCHES, SIDE, PARCELS = 100, 32, 10
FIRST_DAY, REVISIT, PASSES = date(2018, 11, 1), 15, 24  # days between the satellite's passes, of which some are lost
FEWEST_DATES = 16
SHIFT = 70  # days by which a parcel may be early or late
WEEDS, CLOUDY, UNLABELLED = 0.15, 0.2, 0.06  # shares of the ground, of the dates, and of the parcels

# For PASTIS's labels: days from the middle of the season, and the share of the ground that is green then.
GROWTH = {
    0: ((-180, 180), (0.3, 0.3)),  # background: no season
    1: ((-110, -60, -25, -15, 15, 25, 60, 110), (0, 1, 1, 0.1, 0.1, 1, 1, 0)),  # meadow: mown once
    2: ((-110, 50, 70, 80), (0, 1, 1, 0)),  # wheat: slow to grow, and then harvested
    3: ((-80, -70, -50, 110), (0, 1, 1, 0)),  # corn: quick to grow, and slow to dry
    7: ((-50, -20, 20, 50), (0, 1, 1, 0)),  # sunflower: a short season
    9: ((-100, -70, 70, 100), (0, 1, 1, 0)),  # beet: a long one
}
# Reflectance times 10,000 in Sentinel-2's ten bands, from blue to short-wave infrared.
SOIL = np.array([900, 1200, 1500, 1750, 1950, 2100, 2250, 2350, 3100, 2600])
LEAF = np.array([300, 650, 350, 1050, 3200, 4100, 4350, 4450, 1900, 900])
CLOUD = np.array([6500, 6300, 6300, 6500, 6600, 6700, 6800, 6700, 4800, 3700])


def simulated_parcels() -> Path:
    return cached("sample-earth", VERSION, _write)


def _write(root: Path) -> None:
    rng = np.random.default_rng(0)
    features = []
    statistics: dict[int, list[np.ndarray]] = {fold: [] for fold in FOLDS}
    for patch in range(PATCHES):
        fold = FOLDS[patch % len(FOLDS)]
        days = REVISIT * np.sort(rng.choice(PASSES, rng.integers(FEWEST_DATES, PASSES - 3), replace=False))
        series, labels = _simulate(rng, days)
        target = np.stack([labels, 0 * labels, 0 * labels])  # the other two channels are not read
        for file, array in ((series_file(root, patch), series), (labels_file(root, patch), target)):
            file.parent.mkdir(exist_ok=True)
            np.save(file, array)
        dates = {frame: int(f"{FIRST_DAY + timedelta(day):%Y%m%d}") for frame, day in enumerate(days.tolist())}
        properties = {"ID_PATCH": patch, "Fold": fold, "dates-S2": dates}
        features.append({"type": "Feature", "geometry": None, "properties": properties})
        statistics[fold].append(np.stack([series.mean((0, 2, 3)), series.std((0, 2, 3))]))

    (root / METADATA).write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    means = {f"Fold_{fold}": np.mean(own, axis=0).round().tolist() for fold, own in statistics.items()}
    (root / STATISTICS).write_text(json.dumps({key: {"mean": mean, "std": std} for key, (mean, std) in means.items()}))


def _simulate(rng: np.random.Generator, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A patch's series, int16 [T, 10, SIDE, SIDE], and its labels."""
    pixels = np.indices((SIDE, SIDE)).transpose(1, 2, 0)
    parcel = np.abs(pixels[:, :, None] - rng.uniform(0, SIDE, (PARCELS, 2))).sum(-1).argmin(-1)
    crops = rng.choice(list(GROWTH), 2 * PARCELS)  # each parcel's own, and then its weeds
    seasons = days[:, None] - REVISIT * PASSES / 2 - rng.uniform(-SHIFT, SHIFT, len(crops))
    green = np.stack([np.interp(season, *GROWTH[crop]) for crop, season in zip(crops, seasons.T, strict=True)], axis=1)
    green = rng.uniform(0, 0.3, len(crops)) + rng.uniform(0.4, 0.7, len(crops)) * green

    patchiness = _blobs(rng, 1)
    weedy = patchiness > np.quantile(patchiness, 1 - WEEDS)
    plant = np.where(weedy, PARCELS + parcel, parcel)
    cover = green[:, None, plant] + 0.05 * rng.standard_normal((len(days), 1, SIDE, SIDE))
    soil = SOIL[:, None, None] * rng.uniform(0.7, 1.3, PARCELS)[parcel]
    series = soil + cover * (LEAF[:, None, None] - soil)
    for frame in np.flatnonzero(rng.random(len(days)) < CLOUDY):
        series[frame] += (0.5 + _blobs(rng, 5)).clip(0, 1) * (CLOUD[:, None, None] - series[frame])
    series += 60 * rng.standard_normal(series.shape)

    labels = np.where(rng.random(PARCELS) < UNLABELLED, VOID, crops[:PARCELS])[parcel]
    return series.round().astype(np.int16), labels.astype(np.uint8)


def _blobs(rng: np.random.Generator, width: float) -> np.ndarray:
    """Smooth noise [SIDE, SIDE] of deviation 1."""
    field = gaussian_filter(rng.standard_normal((SIDE, SIDE)), width)
    return field / field.std()
