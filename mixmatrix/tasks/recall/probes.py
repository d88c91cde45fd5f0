"""The probes of Zoology (Arora et al., arXiv 2312.04927) and MAD (Poli et al., arXiv 2403.17844).

Each gives tokens [L] and targets [L]. A target stands at the position that must produce it.
"""

import numpy as np
from numpy.random import Generator

from mixmatrix.tasks.recall.settings import ProbeSettings

IGNORED = -100
Probe = tuple[np.ndarray, np.ndarray]


def multi_query(data: ProbeSettings, random: Generator, training: bool) -> Probe:
    """K pairs of key and value, and then each key once more, mostly soon. Other positions hold 0."""
    half, K = data.vocabulary // 2, data.items
    keys, values = 1 + random.choice(half - 1, K, replace=False), half + random.choice(half, K, replace=False)
    weights = np.arange(1, (data.length - 2 * K) // 2 + 1) ** -0.99
    asked_at = 2 * K + 2 * random.choice(len(weights), K, replace=False, p=weights / weights.sum())

    tokens, targets = np.zeros(data.length, np.int64), np.full(data.length, IGNORED)
    tokens[: 2 * K : 2], tokens[1 : 2 * K : 2] = keys, values
    tokens[asked_at], targets[asked_at] = keys, values
    return tokens, targets


def selective_copy(data: ProbeSettings, random: Generator, training: bool) -> Probe:
    """n tokens scattered among blanks, a marker, and n blanks at which to repeat them in order."""
    n, blank, marker = data.items, data.vocabulary - 2, data.vocabulary - 1
    content, last = random.integers(blank, size=n), data.length - n - 2
    tokens, targets = np.full(data.length, blank), np.full(data.length, IGNORED)
    tokens[[*np.sort(random.choice(last, n - 1, replace=False)), last]] = content
    tokens[last + 1], targets[-n:] = marker, content
    return tokens, targets


def in_context(data: ProbeSettings, random: Generator, training: bool) -> Probe:
    """Keys with their values under a fresh map. Every next token is learned; only repeated keys' values are scored."""
    half = data.vocabulary // 2
    keys = random.integers(half, size=data.length // 2)
    keys[-1] = random.choice(keys[:-1])  # so that every sequence has something to recall
    values = half + random.integers(half, size=half)[keys]
    tokens, targets = np.column_stack([keys, values]).flatten(), np.full(data.length, IGNORED)
    if training:
        targets[:-1] = tokens[1:]
    else:
        targets[::2] = values
        targets[2 * np.unique(keys, return_index=True)[1]] = IGNORED
    return tokens, targets


PROBES = {"multi_query": multi_query, "selective_copy": selective_copy, "in_context": in_context}


def chance(data: ProbeSettings) -> float:
    """The accuracy of guessing among all possible answers."""
    return 1 / (data.vocabulary - 2) if data.probe == "selective_copy" else 2 / data.vocabulary
