"""A custom metric has no accuracy. Displays, frames and plots report its values instead."""

import pytest
from numpy.testing import assert_allclose

import tlloc

GOOD = ["The pilot is", "The are was", "The pilot was"]
BAD = ["The are is", "The is was", "The is was"]


def get_token_log_probability(log_probabilities):
    return log_probabilities[:, 5]


@pytest.fixture(scope="module", params=[None, [(" are", " is")] * 3], ids=["no answers", "answers"])
def run(load, request):
    return tlloc.CachedRun(load("gpt2"), tlloc.Pairs(GOOD, BAD, request.param), metric=get_token_log_probability)


def test_no_display_frame_or_plot_reports_accuracy(run, load):
    ranking = tlloc.attribute(load("gpt2"), run.pairs, "head", metric=get_token_log_probability)
    results = [run.score(), run.ablate("L1.H2"), run.steer("L1.H2", scale=2), run.dose_curve(ranking, [1, 2])]
    results.append(run.patch("L1.H2"))
    if run.pairs.answers:
        edges = "embed->L0.H1.v L0.H1->logits"
        results.append(run.patch(edges))
        results.append(tlloc.check_circuit(load("gpt2"), run.pairs, edges, metric=get_token_log_probability))
    for result in results:
        text = " ".join([repr(result), *result.to_frame().columns, str(result.plot().layout.to_plotly_json())])
        assert not [word for word in ("ccuracy", "correct", "flipped", "KL") if word in text], type(result)


def test_accuracy_attributes_raise(run):
    attributes = [
        (run.score(), ("accuracy", "correct", "interval", "margin")),
        (run.ablate("L1.H2"), ("drop", "flipped", "control_accuracy")),
        (run.patch("L1.H2"), ("accuracy", "accuracy_interval")),
    ]
    for result, names in attributes:
        for name in names:
            with pytest.raises(tlloc.NotApplicableError, match="custom metric"):
                getattr(result, name)


def test_frames_and_plots_hold_the_metric_means(run, load):
    effect = run.ablate("L1.H2", controls=1)
    means = [scores.good.mean() for scores in effect.conditions.values()]
    assert_allclose(effect.to_frame()["good"], means)
    assert_allclose(effect.to_frame()["change"], means - means[0], atol=1e-6)
    assert_allclose(effect.plot().data[0].y, means)
    assert f"{effect.ablated.good.mean():.3g} on good, {effect.ablated.bad.mean():.3g} on bad" in repr(effect)

    curve = run.dose_curve(tlloc.attribute(load("gpt2"), run.pairs, "head", metric=get_token_log_probability), [1, 2])
    assert_allclose(curve.plot().data[0].y, [effect.ablated.good.mean() for effect in curve.effects])
    assert_allclose(curve.to_frame()["bottom"], [effect.ablated.good.mean() for effect in curve.bottom_effects])
