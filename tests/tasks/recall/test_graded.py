"""The graded probes' answers and levels, against a reading of each sequence by hand."""

import itertools

import numpy as np
import pytest
import torch
from helpers.tasks import build_task, describe, settings_of

from mixmatrix import UsageError
from mixmatrix.tasks.recall.probes import IGNORED


def by_hand(probe, tokens):
    """Return the answer and its level at each position that asks for one."""
    if probe == "graded_recall":
        pairs = list(itertools.takewhile(lambda pair: pair[1] >= 32, zip(tokens[::2], tokens[1::2], strict=True)))
        return {at: (dict(pairs)[tokens[at]], len(pairs)) for at in range(2 * len(pairs), len(tokens))}

    def level(distance):
        return next(2**power for power in itertools.count(2) if distance <= 2**power)

    if probe == "needle":
        [needle] = [at for at, token in enumerate(tokens) if token >= 32]
        return {at: (tokens[needle], level(at - needle)) for at, token in enumerate(tokens) if token == 0}
    if probe == "parity":
        return {at: (sum(tokens[: at + 1]) % 2, level(at + 1)) for at in range(len(tokens))}
    orders, cups, answers = list(itertools.permutations(range(3))), np.arange(3), {}
    for at, token in enumerate(tokens):
        cups = cups[list(orders[token])]
        answers[at] = (orders.index(tuple(cups)), level(at + 1))
    return answers


@pytest.mark.parametrize("probe", ["graded_recall", "needle", "parity", "permutations"])
def test_answers_and_accuracy_by_level(probe):
    items = 3 if probe == "permutations" else 4
    overrides = {"data.probe": probe, "data.items": items, "data.test_length": 40, "model.position_table": False}
    info, settings = describe("recall", overrides=overrides), settings_of("recall", overrides=overrides)
    assert [len(info.splits[split][0][0]) for split in ("train", "val", "test")] == [16, 16, 40]

    task = build_task("recall", settings, info.facts).eval()
    tokens, targets, _ = batch = next(iter(task.Data(settings, info, 0).test_dataloader()))
    with torch.no_grad():
        task.evaluate(batch)
        given = task(tokens).argmax(2)
    right = {}
    for row, sequence in enumerate(tokens.tolist()):
        answers = by_hand(probe, sequence)
        assert targets[row].tolist() == [answers.get(at, [IGNORED])[0] for at in range(40)]
        for at, (answer, level) in answers.items():
            right.setdefault(f"accuracy_at/{level}", []).append(given[row, at] == answer)
            if probe == "needle" and at < 16:
                right.setdefault(f"accuracy_within_length_at/{level}", []).append(given[row, at] == answer)
    by_level = {name: value for name, value in task.scores().items() if "_at/" in name}
    assert by_level == pytest.approx({name: np.mean(values) for name, values in right.items()}) and len(by_level) > 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.test_length": 8}, "test_length must be"),
        ({"data.probe": "permutations", "data.items": 5}, "fits at most 4 items"),
        ({"data.probe": "graded_recall", "data.items": 8}, "fits at most 7 items"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        settings_of("recall", overrides=overrides)
