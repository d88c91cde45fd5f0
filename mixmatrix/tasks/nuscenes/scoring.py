"""The protocol `detection_cvpr_2019`. Boxes are rows as in `Index.annotations`, in the global frame."""

import math
from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation

from mixmatrix.tasks.nuscenes.classes import BARRIER, BICYCLE, CLASSES, CONE, MOTORCYCLE, RACK, RANGE_OF_LABEL
from mixmatrix.tasks.nuscenes.keyframes import Truth

THRESHOLDS = (0.5, 1, 2, 4)  # metres between centres
FOR_ERRORS = THRESHOLDS.index(2)
ERRORS = ("translation", "scale", "orientation", "velocity", "attribute")
UNDEFINED = {CONE: ERRORS[2:], BARRIER: ERRORS[3:]}
RECALLS = np.linspace(0, 1, 101)
FIRST_RECALL, PRECISION_FLOOR = 11, 0.1


def judge(found: np.ndarray, truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """One sample's verdicts, and its true boxes of each class.

    A verdict is a row for each detection that counts: label, score, a hit or miss at each threshold, and five errors.
    """
    given = truth.annotations
    true = given[_counts(given, truth) & (given["lidar_points"] + given["radar_points"] > 0)]
    found = found[_counts(found, truth)]
    distances = np.linalg.norm(found["centre"][:, None, :2] - true["centre"][:, :2], axis=2)
    distances[found["label"][:, None] != true["label"]] = np.inf

    partners = np.stack([_partners(distances, _best_first(found["score"]), limit) for limit in THRESHOLDS], axis=1)
    errors, matched = np.zeros((len(found), len(ERRORS))), partners[:, FOR_ERRORS] >= 0
    errors[matched] = _errors(found[matched], true[partners[matched, FOR_ERRORS]])
    verdicts = np.column_stack([found["label"], found["score"], partners >= 0, errors])
    return verdicts, np.bincount(true["label"], minlength=len(CLASSES))


def summarise(verdicts: np.ndarray, true_counts: np.ndarray) -> dict[str, float]:
    """The scores of a split, from its verdicts in the order of the results file."""
    verdicts = verdicts[_best_first(verdicts[:, 1])]
    ap, errors = np.zeros((len(CLASSES), len(THRESHOLDS))), np.ones((len(CLASSES), len(ERRORS)))
    for label, count in enumerate(true_counts):
        scores, hits, own_errors = np.split(verdicts[verdicts[:, 0] == label, 1:], [1, 1 + len(THRESHOLDS)], axis=1)
        for threshold in np.flatnonzero(hits.any(0)):
            total = hits[:, threshold].cumsum()
            precision = np.interp(RECALLS, total / count, total / np.arange(1, len(total) + 1), right=0)
            ap[label, threshold] = (precision[FIRST_RECALL:] - PRECISION_FLOOR).clip(0).mean() / (1 - PRECISION_FLOOR)
        if (matched := hits[:, FOR_ERRORS] > 0).any():
            errors[label] = _mean_errors(scores[:, 0], matched, own_errors[matched], count)
        errors[label, [ERRORS.index(name) for name in UNDEFINED.get(label, ())]] = np.nan

    mean_errors, occurs = np.nanmean(errors, axis=0), true_counts > 0
    named: Mapping[str, float] = {
        "nds": (5 * ap.mean() + (1 - mean_errors).clip(0).sum()) / 10,
        "map": ap.mean(),
        **{f"{name}_error": value for name, value in zip(ERRORS, mean_errors, strict=True)},
        "ap_2m_present": ap[occurs, FOR_ERRORS].sum() / max(occurs.sum(), 1),
        **{f"ap_{name}": row.mean() for name, row, present in zip(CLASSES, ap, occurs, strict=True) if present},
    }
    return {name: float(value) for name, value in named.items()}


def _best_first(scores: np.ndarray) -> np.ndarray:
    """Of equal scores the later comes first, as in the official evaluator."""
    return scores.argsort(kind="stable")[::-1]


def _counts(boxes: np.ndarray, truth: Truth) -> np.ndarray:
    """Whether each is within its class's range, and is not a cycle in a rack."""
    counts = np.linalg.norm(boxes["centre"][:, :2] - truth.vehicle[:2], axis=1) < RANGE_OF_LABEL[boxes["label"]]
    for rack in truth.annotations[truth.annotations["label"] == RACK]:
        within = (boxes["centre"] - rack["centre"]) @ Rotation.from_quat(rack["rotation"][[1, 2, 3, 0]]).as_matrix()
        counts &= ~((abs(within) <= rack["size"] / 2).all(1) & np.isin(boxes["label"], (BICYCLE, MOTORCYCLE)))
    return counts


def _partners(distances: np.ndarray, order: np.ndarray, limit: float) -> np.ndarray:
    """In that order, each detection takes the nearest true box that is still free. -1 is none."""
    partners, free = np.full(len(distances), -1), distances.copy()
    for detection in order[(distances[order] < limit).any(1)]:
        if free[detection, nearest := free[detection].argmin()] < limit:
            partners[detection], free[:, nearest] = nearest, np.inf
    return partners


def _errors(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    shared = np.minimum(found["size"], true["size"]).prod(1)
    period = np.where(true["label"] == BARRIER, math.pi, 2 * math.pi)
    turn = np.arctan2(*true["heading"].T[1::-1]) - np.arctan2(*found["heading"].T[1::-1])
    return np.column_stack(
        [
            np.linalg.norm((found["centre"] - true["centre"])[:, :2], axis=1),
            1 - shared / (found["size"].prod(1) + true["size"].prod(1) - shared),
            abs((turn + period / 2) % period - period / 2),
            np.linalg.norm((found["velocity"] - true["velocity"])[:, :2], axis=1),
            np.where(true["attribute"] == 0, np.nan, found["attribute"] != true["attribute"]),
        ]
    )


def _mean_errors(scores: np.ndarray, matched: np.ndarray, errors: np.ndarray, true_count: int) -> np.ndarray:
    """Running means down the ranking, which skip what is unknown, averaged over the recalls that are reached."""
    score_at = np.interp(RECALLS, matched.cumsum() / true_count, scores, right=0)[FIRST_RECALL:]
    score_at = score_at[score_at > 0]
    known = (~np.isnan(errors)).cumsum(0)
    running = np.where(known[-1] > 0, np.nancumsum(errors, axis=0) / known.clip(1), 1)
    if not len(score_at):
        return np.ones(len(ERRORS))
    return np.array([np.interp(score_at, scores[matched][::-1], column[::-1]).mean() for column in running.T])
