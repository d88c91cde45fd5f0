"""Moving objects as a spinning LiDAR on a vehicle sees them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SENSOR_PLACE, SENSOR_YAW = (0.94, 0.0, 1.84), -math.pi / 2  # on the vehicle, as in nuScenes
REACH = 15.0  # metres
ELEVATIONS = np.radians(np.linspace(-18, 6, 7))
AZIMUTHS = 120
GROUND_RETURNS, RANGE_NOISE = 0.08, 0.02  # asphalt is dark, and gives back few of its rays
SLACK = 0.1  # metres by which a box is larger than its object


class Kind(NamedTuple):
    category: str
    size: tuple[float, float, float]
    top_speed: float
    bonnet: float  # the share of its length, at the front, that is only half as high
    shine: int = 0  # added to the intensity of its points


@dataclass(frozen=True)
class Mover:
    kind: Kind
    size: np.ndarray  # length, width and height
    start: np.ndarray  # x and y at time 0, in the global frame
    yaw: float
    speed: float
    turning: float = 0  # radians a second

    def at(self, time: float) -> tuple[np.ndarray, float]:
        """The place on the ground, and the yaw."""
        chord = self.yaw + self.turning * time / 2
        place = self.start + self.speed * time * np.array([math.cos(chord), math.sin(chord)])
        return place, self.yaw + self.turning * time

    def clears(self, other: "Mover", times: np.ndarray) -> bool:
        gap = (math.hypot(*self.size[:2]) + math.hypot(*other.size[:2])) / 2
        return all(math.dist(self.at(time)[0], other.at(time)[0]) > gap for time in times)


def sweep(rng: np.random.Generator, vehicle: Mover, objects: list[Mover], time: float) -> tuple[np.ndarray, np.ndarray]:
    """Points [N, 5] in the sensor's frame, as a .pcd.bin file has them, and how many fell on each object."""
    ring, tick = np.divmod(np.arange(len(ELEVATIONS) * AZIMUTHS), AZIMUTHS)
    azimuth = (tick + rng.random()) * 2 * math.pi / AZIMUTHS
    level = np.cos(ELEVATIONS[ring])
    rays = np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(ELEVATIONS[ring])])  # [3, R]
    place, yaw = vehicle.at(time)
    sensor = np.append(place, 0) + _turn(yaw) @ SENSOR_PLACE

    with np.errstate(divide="ignore"):
        ground = np.where(rays[2] < 0, -sensor[2] / rays[2], np.inf)
        ranges = np.stack([*(_range_to(each, time, sensor, yaw + SENSOR_YAW, rays) for each in objects), ground])
    target, distance = ranges.argmin(0), ranges.min(0)
    returns = (distance < REACH) & ((target < len(objects)) | (rng.random(len(ring)) < GROUND_RETURNS))
    xyz = rays[:, returns] * rng.normal(distance[returns], RANGE_NOISE)
    shine = np.array([*(each.kind.shine for each in objects), 0])[target[returns]]
    points = np.column_stack([xyz.T, rng.integers(1, 8, returns.sum()) + shine, ring[returns]])
    return points.astype(np.float32), np.bincount(target[returns], minlength=len(objects) + 1)[:-1]


def _range_to(mover: Mover, time: float, sensor: np.ndarray, sensor_yaw: float, rays: np.ndarray) -> np.ndarray:
    """Along each ray, to the nearer of an object's two blocks: its body, and its cabin on top."""
    place, yaw = mover.at(time)
    origin, rays = _turn(-yaw) @ (sensor - np.append(place, 0)), _turn(sensor_yaw - yaw) @ rays
    x, y, top = (mover.size - 2 * SLACK) / (2, 2, 1)
    low, high = np.array([-x, -y, 0]), np.array([[x, y, top / 2], [x * (1 - 2 * mover.kind.bonnet), y, top]])
    near, far = (low - origin)[:, None] / rays, (high - origin)[:, :, None] / rays  # [3, R], [2, 3, R]
    enters, leaves = np.minimum(near, far).max(1), np.maximum(near, far).min(1)
    return np.where((enters > 0) & (enters < leaves), enters, np.inf).min(0)


def _turn(yaw: float) -> np.ndarray:
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
