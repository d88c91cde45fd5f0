"""A card's sentences from known curves, its measure of context on known models, and the whole command."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import FAULTY
from helpers.commands import invoke
from helpers.mixers import RUNNING_MEAN, plugin_source
from helpers.reports import runs

from mixmatrix import Unsupported, UsageError
from mixmatrix.diagnose.context import LENGTHS, measure_context
from mixmatrix.diagnose.panels import TITLES, blame, solved_up_to
from mixmatrix.diagnose.probes import Attempts
from mixmatrix.diagnose.rival import nearest_rival
from mixmatrix.matrix.store.connection import CARD_TAG, Store
from mixmatrix.matrix.store.writer import log_metrics


def test_a_level_is_solved_only_with_all_below_it():
    assert solved_up_to({1: 1, 2: 0.95, 4: 0.5, 8: 1}) == 2 and solved_up_to({1: 0.89, 2: 1}) == 0


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize(
    ("by_rate", "sentence"),
    [
        ([(1, 1, 0), (0.1, 0.1, 0)], ""),
        ([(0.5, 0.1, 0), (0.5, 0.1, 0)], "may have failed to train"),
        ([(1, 0.5, 0.2), (1, 0.5, 0)], "still improving"),
        ([(1, 0.5, 0), (1, 0.1, 0), None], "only at the rate"),
        ([(1, 0.5, 0), (1, 0.45, 0), None], "at 2 of 3 rates while attention gets further"),
        ([(1, 0.8, 0), (1, 0.8, 0)], "no other mixer does clearly better"),
    ],
)
def test_a_limit_of_the_mixer_is_told_from_one_of_training(store, by_rate, sentence):
    """Each rate has its accuracy at an easy level and at a hard one, and its gain at the last validation."""
    experiment_id, attempts = store.begin_matrix("probes"), []
    for place, result in enumerate(by_rate):
        if result is None:
            attempts += runs("mine", ["diverged"])
            continue
        easy, hard, gain = result
        metrics = {"val/accuracy_at/1": easy, "val/accuracy_at/2": hard, "val/accuracy": (easy + hard) / 2}
        run_id = store.client.create_run(experiment_id).info.run_id
        for step, lost in enumerate((gain, 0)):
            log_metrics(store.client, run_id, {"val/accuracy": metrics["val/accuracy"] - lost}, step)
        [record] = runs("mine", [0.5], metrics=metrics | {"val/loss": place})
        attempts.append(replace(record, run_id=run_id))
    found = blame(store, Attempts(attempts), "" if "no other" in sentence else "attention")
    assert sentence in found and bool(found) == bool(sentence)


def test_the_context_that_a_model_needs_is_where_its_loss_falls():
    period = 50
    text = torch.randint(4, (period,), generator=torch.Generator().manual_seed(0)).repeat(40)

    def copying(tokens):
        """Predicts the token of one period ago, where it can see it."""
        if tokens.shape[1] > 512:
            raise Unsupported("it ends at 512")
        return F.pad(30.0 * F.one_hot(tokens, 4), (0, 0, period - 1, 0))[:, : tokens.shape[1]]

    curve = measure_context(copying, text)
    assert curve.bits == pytest.approx({n: 2 * (n < period) for n in LENGTHS if n <= 512}, abs=1e-5)
    assert curve.why_it_ends == "it ends at 512"

    peeking = measure_context(
        lambda tokens: copying(tokens) + (tokens.shape[1] > 30) * F.one_hot(tokens.roll(-1, 1), 4), text
    )
    assert max(peeking.bits) == 24 and peeking.why_it_ends == "at 32 bytes it reads ahead"


def test_the_nearest_rival_is_of_the_mixers_own_kind():
    nearest = {name: nearest_rival(name, {}) for name in ("attention", "kda", "pom2024")}
    assert nearest["attention"] == "gated_attention" and nearest["kda"] in ("gla", "gated_deltanet")
    assert nearest_rival("pom", {}) != "pom" and nearest["pom2024"] != "gated_attention"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mine.py", "takes a mixer's name"),
        ("pmo", "unknown mixer 'pmo'"),
        ("pom --set degre=3", "did you mean 'degree'"),
        ("pom --rates 0.01", "at least two different rates"),
        ("pom -o card.pdf", "an .html or .png file"),
    ],
)
def test_bad_usage_is_refused_before_anything_trains(write, line, message):
    with pytest.raises(UsageError, match=message):
        invoke(f"diagnose {line}")
    assert not Path("mixmatrix-runs").exists()


@pytest.mark.long
def test_a_plugin_gets_its_card_and_a_second_card_trains_nothing(write):
    write("mine.py", RUNNING_MEAN)
    line = "diagnose mine --plugin mine.py --set scale=2 --rival local --steps 2 --rates 0.01,0.02"
    first = invoke(line)
    assert [sentence.partition(". ")[0] for sentence in first.stdout.splitlines()] == list(TITLES)
    assert Path("mine-card.html").read_text("utf-8").count("<img") == 11

    assert "mine defines no step, so the size of its state is unknown" in first.stdout

    second = invoke(line)
    assert second.stderr.count(" 0 to run") == 4 and second.stdout.splitlines()[:5] == first.stdout.splitlines()[:5]
    store = Store(None)
    [cards] = [each for each in store.all_experiments() if CARD_TAG in each.tags]
    latest = store.runs([cards.experiment_id])[-1].info.run_id
    card = json.loads(store.artifact(latest, "card.json", None).read_text())
    assert latest in cards.tags[CARD_TAG] and card["labels"] == ["mine[scale=2.0]", "attention", "local"]
    assert list(card["panels"][0]["plots"][0]["lines"]["attention"]) == ["1", "2", "4", "8", "16", "32"]


@pytest.mark.long
def test_a_mixer_that_reads_ahead_is_told_why_five_probes_do_not_apply(write):
    write("mine.py", plugin_source())
    *probes, costs = invoke("diagnose mine --plugin mine.py -o card.png").stdout.splitlines()
    assert len(probes) == 5 and "does not apply: mine reads ahead" in probes[0] and "causal model too" in probes[4]
    assert "a layer of mine takes" in costs and Path("card.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_a_mixer_that_only_claims_to_be_causal_is_refused_before_anything_trains(write):
    write("faulty.py", FAULTY.read_text())
    with pytest.raises(UsageError, match=r"peeks cannot be probed: .* breaks the rule 'future'"):
        invoke("diagnose peeks --plugin faulty.py --rival local --rates 0.01,0.02")
    assert not Store(None).experiments()
