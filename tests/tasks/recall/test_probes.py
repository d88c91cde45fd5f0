"""Each probe's targets against a solver that sees only the tokens, and what attention makes of them."""

import numpy as np
import pytest
import torch
from helpers.tasks import build_task, describe, settings_of

import mixmatrix
from mixmatrix import UsageError
from mixmatrix.tasks.recall.data import Batch
from mixmatrix.tasks.recall.probes import IGNORED
from mixmatrix.tasks.recall.task import Recall


def sequences(split="test", **data):
    samples = describe("recall", overrides={f"data.{key}": value for key, value in data.items()}).splits[split]
    return [[part.tolist() for part in samples[index]] for index in range(60)]


def asked(targets):
    return {position: target for position, target in enumerate(targets) if target != IGNORED}


def test_multi_query_asks_for_each_key_once_and_never_shows_the_value_again():
    for tokens, targets in sequences(length=32, items=5):
        table = dict(zip(tokens[:10:2], tokens[1:10:2], strict=True))
        assert len(set(table.values())) == 5 and all(0 < key < 32 <= value for key, value in table.items())
        assert asked(targets) == {t: table[token] for t, token in enumerate(tokens) if t >= 10 and token}
        assert sorted(filter(None, tokens[10:])) == sorted(table)


def test_multi_query_asks_soon_more_often_than_late():
    first = [min(asked(targets)) for _, targets in sequences(length=64, items=1)]
    assert np.median(first) < 20  # 32 if every place were as likely


def test_selective_copy_asks_for_the_tokens_in_order_after_the_marker():
    found = sequences(probe="selective_copy", vocabulary=16, length=40, items=6)
    for tokens, targets in found:
        assert tokens[33:] == [15] + [14] * 6
        assert asked(targets) == dict(enumerate((token for token in tokens if token < 14), start=34))
    assert len({tuple(token < 14 for token in tokens) for tokens, _ in found}) > 50


def test_in_context_recall_scores_only_keys_seen_before_and_trains_on_every_token():
    for tokens, targets in sequences(probe="in_context", vocabulary=16, length=20):
        known, expected = {}, {}
        for t in range(0, 20, 2):
            if tokens[t] in known:
                expected[t] = known[tokens[t]]
            assert known.setdefault(tokens[t], tokens[t + 1]) == tokens[t + 1] >= 8
        assert asked(targets) == expected and 18 in expected
    assert all(targets[:-1] == tokens[1:] for tokens, targets in sequences("train", probe="in_context"))


def test_the_splits_are_separate_streams():
    drawn = [tuple(tokens) for split in ("train", "val", "test") for tokens, _ in sequences(split)]
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize(
    ("data", "message"),
    [({"items": 5}, "at most 4 items"), ({"length": 17}, "must be even"), ({"path": "x"}, "reads no data")],
)
def test_settings_that_cannot_be_generated_are_refused(data, message):
    with pytest.raises(UsageError, match=message):
        sequences(**data)


@torch.no_grad()
def test_accuracy_is_over_answers_and_the_version_is_pinned():
    task = build_task("recall", settings_of("recall"), {}).eval()
    tokens, targets = torch.tensor(sequences()).unbind(1)
    loss = task.loss(Batch.of(tokens, targets)).item()
    assert (Recall.version, loss) == (2, pytest.approx(4.16553, abs=1e-4)), "results moved: raise version"

    targets[targets != IGNORED] = task(tokens)[targets != IGNORED].argmax(1)
    targets[:15, -1] = 63  # one wrong answer more in a quarter of the sequences
    task.evaluate(Batch.of(tokens, targets))
    assert (task.scores()["accuracy"], task.scores()["whole_sequences"]) == (240 / 255, 0.75)


@pytest.mark.long
def test_attention_solves_multi_query_recall_where_identity_guesses(tmp_path):
    attention, identity = mixmatrix.run(tasks="recall", mixers="attention,identity", store=tmp_path).score
    guessing_among_the_values_shown = 1 / 4
    assert attention > 0.95 and identity < guessing_among_the_values_shown
