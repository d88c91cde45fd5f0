"""PTv3's augmentation, for LiDAR scans and for rooms."""

import numpy as np
from scipy.ndimage import map_coordinates, uniform_filter
from scipy.spatial.transform import Rotation

from mixmatrix.tasks.points.clouds import Cloud

TILT = np.pi / 64
JITTER, MOST_JITTER = 0.005, 0.02  # metres
WARPS = ((0.2, 0.4), (0.8, 1.6))  # the grain and the strength of each, in metres
COLOUR_NOISE = 0.05


def augment(cloud: Cloud, policy: str) -> Cloud:
    if policy == "none":
        return cloud
    if policy == "outdoor":
        return _moved(cloud, 0)
    if _chance(0.2):
        cloud = cloud.chosen(np.random.permutation(len(cloud.xyz))[: max(int(0.8 * len(cloud.xyz)), 1)])
    cloud = _moved(cloud, TILT)
    for grain, strength in WARPS if _chance(0.95) else ():
        cloud = cloud._replace(xyz=cloud.xyz + strength * _smooth_noise(cloud.xyz, grain))
    return cloud._replace(shade=_recoloured(cloud.shade))


def _chance(probability: float) -> bool:
    return np.random.random() < probability


def _moved(cloud: Cloud, tilt: float) -> Cloud:
    """About the origin, which is a scan's sensor. Where a room lands does not matter, as its grid starts with it."""
    angles = [np.random.uniform(-most, most) * _chance(0.5) for most in (np.pi, tilt, tilt)]
    mirror = [*np.random.choice([-1, 1], 2), 1]
    turn = Rotation.from_euler("zxy", angles).as_matrix().T * mirror  # for vectors that are rows
    jitter = np.random.normal(0, JITTER, cloud.xyz.shape).clip(-MOST_JITTER, MOST_JITTER)
    xyz = cloud.xyz @ turn * np.random.uniform(0.9, 1.1) + jitter
    return cloud._replace(xyz=xyz, normals=None if cloud.normals is None else cloud.normals @ turn)


def _smooth_noise(xyz: np.ndarray, grain: float) -> np.ndarray:
    """[N, 3]: white noise on a grid, blurred twice and read between its nodes."""
    places = (xyz - xyz.min(0)) / grain + 1
    field = np.random.standard_normal((3, *(places.max(0).astype(int) + 2)))
    for _ in range(2):
        field = uniform_filter(field, (1, 3, 3, 3), mode="constant")
    return np.column_stack([map_coordinates(component, places.T, order=1) for component in field])


def _recoloured(colours: np.ndarray) -> np.ndarray:
    if _chance(0.2):
        spread = np.ptp(colours, axis=0)
        stretched = np.divide(colours - colours.min(0), spread, out=colours.copy(), where=spread > 0)
        colours = colours + np.random.random() * (stretched - colours)
    if _chance(0.95):
        colours = (colours + np.random.uniform(-COLOUR_NOISE, COLOUR_NOISE, 3)).clip(0, 1)
    if _chance(0.95):
        colours = (colours + np.random.normal(0, COLOUR_NOISE, colours.shape)).clip(0, 1)
    return colours
