"""Cross-ablation, dose curves of both ends of a ranking, and checkpoints."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from planted import make_model_info
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import tlloc
from tlloc.stats.intervals import compute_mean_interval

CATEGORIES = ("a_agreement", "b_agreement", "c_agreement", "d", "e", "f", "g", "h")


def make_cross_ablation(drop):
    n = len(CATEGORIES)
    zeros = np.zeros_like(drop)
    return tlloc.CrossAblation(
        make_model_info(),
        CATEGORIES,
        (5,) * n,
        CATEGORIES,
        (9,) * n,
        CATEGORIES,
        CATEGORIES[:3],
        np.ones(n),
        1 - drop,
        drop,
        zeros[0],
        zeros,
    )


def test_specificity_is_an_interaction():
    rng = np.random.default_rng(0)
    agrees = np.arange(8) < 3
    # Row effects, column effects and a set's effect on its own phenomenon must not count as specificity.
    unspecific = 0.2 * agrees[:, None] + 0.1 * agrees + 0.3 * np.eye(8) + 0.01 * rng.normal(size=(8, 8))
    planted = make_cross_ablation(unspecific + 0.1 * np.outer(agrees, agrees))
    assert (planted.tests[0].value, planted.tests[0].p) == (pytest.approx(10, abs=1.5), pytest.approx(1 / 56))
    assert planted.blocks().loc["agreement units"].tolist() == pytest.approx([40, 20, 70, 0], abs=1.5)
    p = [make_cross_ablation(unspecific + 0.05 * rng.normal(size=(8, 8))).tests[0].p for _ in range(150)]
    assert np.mean(np.array(p) <= 0.1) < 0.16


@pytest.mark.parametrize("method", ["contrast", "attribution"])
def test_each_cell_is_an_ablation_on_held_out_pairs(load, method):
    model = load("gpt2")
    sample = tlloc.load_benchmark("sample")
    names = ["subject_verb_simple", "anaphor_number", "negative_polarity", "transitivity"]
    phenomena = {name: sample[name][:30] for name in names}
    matrix = tlloc.specificity(model, phenomena, n=20, method=method, categories=sample)
    assert matrix.sets == (*names, "shared by kinds of agreement", "random")
    assert not matrix.leaked.any()

    def select_units(name):
        train = phenomena[name].split()[0]
        return (
            tlloc.localize(model, train) if method == "contrast" else tlloc.attribute(model, train, net_of_damage=True)
        ).top(n=20)

    with_custom_text = tlloc.specificity(
        model, phenomena, n=20, method=method, categories=sample, text="It rains here."
    )
    expected = tlloc.ablate(
        model, phenomena[names[1]], select_units(names[1]), controls=0, text="It rains here."
    ).damage
    assert with_custom_text.damage[1] == pytest.approx(expected, abs=1e-4)
    for row, units in ((1, select_units(names[1])), (4, select_units(names[0]) & select_units(names[1]))):
        effect = tlloc.ablate(model, phenomena[names[3]].split()[1], units, controls=0)
        actual = matrix.drop[row, 3], matrix.difference_drop[row, 3], matrix.damage[row], matrix.sizes[row]
        assert_allclose(actual, (effect.drop, effect.difference_drop, effect.damage, len(units)), atol=1e-4)
    assert len(matrix.tests) == 2
    assert len(matrix.to_frame()) == 24


def test_cell_tested_on_its_selection_pairs_is_flagged(load, pairs):
    matrix = tlloc.cross_ablate(load("gpt2"), {"mine": pairs}, {"own": tlloc.localize(load("gpt2"), pairs).top(n=3)})
    assert "Not held out" in repr(matrix)


def test_dose_curve_includes_the_lowest_ranked_units(model, pairs):
    train, test = pairs.split()
    ranking = tlloc.localize(model, train)
    frame = tlloc.dose_curve(model, test, ranking, [3, 9]).to_frame()
    lowest = tlloc.ablate(model, test, ranking.grid.get_units_at(np.argsort(ranking.values, axis=None)[:9]), controls=0)
    assert frame[["bottom", "bottom_damage"]].iloc[1].tolist() == pytest.approx(
        [lowest.ablated.accuracy, lowest.damage], abs=1e-5
    )


def test_mean_interval_equals_scipy_and_has_nominal_coverage():
    draws = np.random.default_rng(0).normal(1, 2, (2000, 12))
    low, high = np.array([compute_mean_interval(draw) for draw in draws]).T
    assert_allclose((low[0], high[0]), stats.ttest_1samp(draws[0], 0).confidence_interval())
    assert np.mean((low <= 1) & (high >= 1)) == pytest.approx(0.95, abs=0.015)


def test_across_training_tracks_units_over_checkpoints(get_model_directory, tmp_path):
    pairs = tlloc.load_benchmark("sample")["subject_verb_simple"][:120]
    network, tokenizer = (
        auto_class.from_pretrained(get_model_directory("gpt2")) for auto_class in (AutoModelForCausalLM, AutoTokenizer)
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    rows = [[0, *ids] for ids in tokenizer(list(pairs.good))["input_ids"]]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    for step in range(61):
        if step in (0, 20, 59, 60):
            network.save_pretrained(tmp_path / f"step{step}")
            tokenizer.save_pretrained(tmp_path / f"step{step}")
        optimizer.zero_grad()
        network(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()

    directories = [tmp_path / f"step{step}" for step in (0, 20, 59, 60)]
    result = tlloc.across_training(directories, pairs, "neuron", percent=10)
    frame = result.to_frame().set_index("checkpoint")
    top_sets = [
        set(tlloc.localize(tlloc.load_model(directory), pairs, "neuron").top(10).names) for directory in directories
    ]
    assert frame["shared_with_last"].tolist() == [100 * len(top & top_sets[-1]) / len(top) for top in top_sets]
    assert frame.loc["step0", "shared_with_last"] < 50 < frame.loc["step59", "shared_with_last"]
    assert frame.loc["step0", "accuracy"] + 20 < frame.loc["step60", "accuracy"]
    assert {unit for unit, step in result.appears.items() if step == "step60"} == top_sets[3] - top_sets[2]
    assert len(result.plot().data) == 5
    assert len(tlloc.across_training(directories[2:], pairs, n=7).appears) == 7
    with pytest.raises(tlloc.InputError, match="step61"):
        tlloc.across_training([*directories, tmp_path / "step61"], pairs)


def test_specificity_uses_its_protocol_and_fill(load, monkeypatch):
    from tlloc.aggregate import specificity

    sample = tlloc.load_benchmark("sample")
    model = load("gpt2")
    recorded_sets = {}
    phenomena = {name: sample[name][:12] for name in ("subject_verb_simple", "filler_gap")}
    monkeypatch.setattr(specificity, "cross_ablate", lambda model, tests, sets, **options: recorded_sets.update(sets))
    tlloc.specificity(model, phenomena, "neuron", n=9, method="attribution", fill="mean", protocol=tlloc.PAPER)
    train = phenomena["subject_verb_simple"][:6]
    expected = tlloc.attribute(model, train, "neuron", fill="mean", net_of_damage=True, protocol=tlloc.PAPER).top(n=9)
    assert recorded_sets["subject_verb_simple"] == expected
    assert recorded_sets["random"] == tlloc.random_controls(expected, 1, protocol=tlloc.PAPER)[0]
