"""Cross-validation on planted effects."""

import numpy as np
import pytest

import tlloc


@pytest.fixture
def planted_activations(load):
    """Noise, in which ten units of 96 respond to good sentences, half of them with a negative sign."""
    activations = tlloc.capture(load("gpt2"), tlloc.load_benchmark("sample")["subject_verb_simple"])
    good, bad = np.random.default_rng(0).normal(size=(2, *activations.good.shape))
    good[:, 1, :10] += np.repeat([3, -3], 5)
    bad[:, 2, :10] += 3  # as strong, but a response to bad sentences
    return tlloc.Activations(activations.provenance, activations.sites, activations.pooling, good, bad)


@pytest.mark.parametrize("folds", [2, 5])
def test_planted_effect_replicates_and_its_control_does_not(planted_activations, folds):
    check = tlloc.cross_validate(planted_activations, folds, n=10)
    assert check.shared == tlloc.Units(f"L1.R{index}" for index in range(10))
    assert check.consistency == 100
    assert check.control <= 30
    assert check.chance == pytest.approx(100 * (10 / 96) ** (folds - 1))


def test_control_averages_to_chance(planted_activations):
    checks = [tlloc.cross_validate(planted_activations, n=24, seed=seed) for seed in range(60)]
    assert np.mean([check.control for check in checks]) == pytest.approx(checks[0].chance, abs=3)


def test_paper_control_alternates_labels_of_good_sentences(model, pairs):
    check = tlloc.cross_validate(tlloc.capture(model, pairs[:38], protocol=tlloc.PAPER), n=10)
    relabelled = tlloc.Pairs(pairs.good[20:38:2], pairs.good[19:38:2], paired=False)
    assert check.control_folds[1] == tlloc.localize(model, relabelled, protocol=tlloc.PAPER).top(n=10)
    assert check.folds[0] == tlloc.localize(model, pairs[:19], protocol=tlloc.PAPER).top(n=10)
