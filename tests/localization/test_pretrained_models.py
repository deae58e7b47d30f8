"""Pretrained models, against the paper's own code and against plain Hugging Face."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from reference_model import ReferenceModel

import tlloc

pytestmark = pytest.mark.real

PAPER_CODE = json.loads((Path(__file__).parents[1] / "reference/paper-code.json").read_bytes())
T_TOLERANCE = 0.002


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("case", PAPER_CODE, ids=lambda case: case["phenomenon"])
def test_paper_protocol_reproduces_the_released_code(case):
    model = tlloc.load_model(case["model"])
    pairs = tlloc.load_benchmark("blimp")[case["phenomenon"]]
    activations = tlloc.capture(model, pairs, protocol=tlloc.PAPER)
    for half, expected in ((activations[:500], case["first_half"]), (activations[500:], case["second_half"])):
        ranking = half.contrast()
        for unit, (layer, index, t) in zip(ranking.top(percent=1), expected, strict=True):
            assert ranking.values[layer, index] == pytest.approx(t, abs=T_TOLERANCE)
            assert ranking.values[unit.layer, unit.index] == pytest.approx(t, abs=T_TOLERANCE)
    assert abs(len(tlloc.cross_validate(activations).shared) - case["shared_by_halves"]) <= 1

    effect = tlloc.ablate(
        model, pairs[500:], activations[:500].contrast().top(percent=1), controls=0, protocol=tlloc.PAPER
    )
    assert abs(effect.intact.correct.sum() - round(500 * case["accuracy_intact"])) <= 2
    assert abs(effect.ablated.correct.sum() - round(500 * case["accuracy_ablated"])) <= 2


def test_gpt2_loads_by_its_alias(pairs, hooked):
    model = tlloc.load_model("gpt2-small", hooked=hooked)
    reference_model = ReferenceModel("gpt2")
    for protocol in (tlloc.DEFAULT, tlloc.PAPER):
        scores = tlloc.score(model, pairs[:6], protocol=protocol)
        assert_allclose(scores.good, reference_model.compute_scores(pairs.good[:6], protocol == tlloc.PAPER), atol=1e-3)
    assert (scores.model.name, len(scores.model.revision), scores.model.processed) == ("gpt2", 40, False)


def test_pythia_constant_neurons_are_detected(pairs):
    ranking = tlloc.localize(tlloc.load_model("EleutherAI/pythia-70m"), pairs, "neuron", absolute=True)
    assert ranking.constant[0].all()
    assert ranking.constant[1:].mean() < 0.01
