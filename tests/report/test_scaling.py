"""Scaling fits, on scores that are drawn from known power laws."""

import json

import numpy as np
import pytest
from helpers.reports import compared, runs
from scipy import stats

from mixmatrix import UsageError
from mixmatrix.report.figures import draw_figure
from mixmatrix.report.formats import as_json
from mixmatrix.report.notes import notes


def swept(label, law, sizes=(1e4, 3e4, 1e5, 3e5), seeds=4, noise=0.005, generator=None, variant="", **fields):
    generator = generator or np.random.default_rng(len(label))
    records = []
    for number, size in enumerate(sizes):
        scores = law(size) * np.exp(generator.normal(0, noise, seeds))
        column = {"variant": f"{variant}model.dim={number}", "task_identity": f"{variant}{number}", "family": "f"}
        records += runs(label, scores, parameters=int(size), **{"higher_is_better": False} | column | fields)
    return records


def power(factor, exponent):
    return lambda size: factor * (size / 1e4) ** exponent


def fits_of(*groups):
    return {fit.row: fit for fit in compared(*groups).scaling.fits}


def test_exponents_trends_and_the_extrapolation_are_those_of_the_laws():
    laws = {
        "attention": (power(2, -0.1), ""),
        "falls behind": (power(2.1, -0.05), "its deficit grows"),
        "catches up": (power(3, -0.15), "its deficit shrinks"),
        "passes": (power(2.2, -0.2), "it overtakes"),
        "pulls away": (power(1.9, -0.2), "its lead grows"),
        "starts level": (power(2, -0.05), "its deficit grows"),
        "keeps pace!": (power(2.5, -0.1), "no change is shown"),
    }
    fits = fits_of(*(swept(label, law) for label, (law, _) in laws.items()))
    for label, (law, trend) in laws.items():
        fit = fits[label]
        assert fit.exponent.mean == pytest.approx(np.log(law(np.e) / law(1)), abs=0.005)
        assert fit.trend.partition(":")[0] == trend
        assert fit.prediction.size == 6e5 and fit.prediction.score == pytest.approx(law(6e5), rel=0.02)
        assert fit.prediction.low < fit.prediction.score < fit.prediction.high

    by_seed = [stats.linregress(np.log(fit.sizes), errors).slope for errors in fit.log_errors]
    assert fit.exponent.interval == pytest.approx(tuple(stats.ttest_1samp(by_seed, 0).confidence_interval()))


def test_the_intervals_cover_and_equal_exponents_seldom_get_a_trend():
    generator, law = np.random.default_rng(0), power(2, -0.1)
    trials = [
        fits_of(*(swept(label, law, seeds=3, noise=0.03, generator=generator) for label in ("attention", "mine")))[
            "mine"
        ]
        for _ in range(200)
    ]
    assert np.mean([fit.trend != "no change is shown" for fit in trials]) < 0.09
    assert np.mean([fit.exponent.interval[0] < -0.1 < fit.exponent.interval[1] for fit in trials]) > 0.91
    assert np.mean([fit.prediction.low < law(6e5) < fit.prediction.high for fit in trials]) > 0.91


def test_an_accuracy_is_fitted_by_its_error_and_other_swept_settings_are_fitted_apart():
    accuracy = {"higher_is_better": True, "noise": 0, "macs": None}
    slow = swept("mine", lambda size: 1 - power(0.5, -0.1)(size), variant="train.lr=1,", **accuracy)
    fast = swept("mine", lambda size: 1 - power(0.5, -0.3)(size), variant="train.lr=2,", **accuracy)
    comparison = compared(slow, fast)
    exponents = {fit["task"]: fit["exponent"] for fit in json.loads(as_json(comparison))["scaling"]}
    assert exponents == pytest.approx({"t[train.lr=1]": -0.1, "t[train.lr=2]": -0.3})
    assert len(draw_figure(comparison, {}, "scaling", None).axes) == 2


def test_too_few_points_give_no_extrapolation_or_no_fit():
    law = power(2, -0.1)
    assert fits_of(swept("mine", law, sizes=(1e4, 1e5, 1e6)))["mine"].prediction is None
    assert fits_of(swept("mine", law, sizes=(1e4, 1.5e4, 2e4, 3e4)))["mine"].prediction is None
    assert (
        fits_of(swept("attention", law, seeds=2), swept("mine", law, seeds=2))["mine"].trend == "a trend needs 3 seeds"
    )

    lost = runs(
        "mine", [0, 0, 0, 0, "diverged"], variant="model.dim=0", task_identity="0", family="f", parameters=10**4
    )
    for records, reason in (
        (swept("mine", law, sizes=(1e4, 1e6)), "needs 3 sizes"),
        (swept("mine", law) + lost[4:], "no score"),
    ):
        comparison = compared(records)
        assert not comparison.scaling.fits and any(reason in note for note in notes(comparison))
        with pytest.raises(UsageError, match=reason):
            draw_figure(comparison, {}, "scaling", None)
