"""Units at positions: their names and sets, and edits that equal plain hooks."""

from dataclasses import replace

import pytest
import torch
from hook_reference import HOOKS, encode_text, make_replacement_hooks, read_activations, score_with_edits
from numpy.testing import assert_allclose
from samples import CLOSE, LONG

import tlloc
from tlloc import InputError, Texts, Unit, Units

STRINGS = ["The pilots are late.", "The pilots are calm and late now.", LONG]
# One head at two positions, a negative position, the last block, BOS, and a unit without a position.
POSITIONED = Units("L0.H1@1 L0.H1@3 L0.H2@3 L1.N3@-3 L1.R5@2 L2.M4@2 L0.A2@0 L1.N7")


def make_hooks(units, change=lambda unit, old: 0):
    return [
        *make_replacement_hooks([unit], change, slice(1, None) if unit.position is None else unit.position)
        for unit in units
    ]


def make_source_hooks(model, units, source):
    values = {
        unit: read_activations(model, source, unit.site, unit.layer)[0, unit.position, unit.index] for unit in units
    }
    return make_hooks(units, lambda unit, old: values[unit])


def score_strings(model, hooks):
    return [score_with_edits(model, text, hooks) for text in STRINGS]


@pytest.mark.parametrize(
    ("name", "position"), [("L5.N1308@9", 9), ("L5.H1@-1", -1), ("L5.H1@Subject:last", "Subject:last")]
)
def test_name_round_trips(name, position):
    unit = Unit.parse(name)
    assert (unit.position, str(unit)) == (position, name)


def test_sets_tell_positions_apart(tmp_path):
    units = Units("L1.N3@2 L1.N3@subject L1.N3 L1.N3@2")
    assert len(units) == 3
    assert units & "L1.N3@2 L1.N3@4" == Units("L1.N3@2")
    assert units.without_positions() == Units("L1.N3")
    assert list(map(str, sorted(units))) == ["L1.N3", "L1.N3@2", "L1.N3@subject"]
    assert units.to_frame()["position"].tolist() == [2, "subject", None]
    units.save(tmp_path / "units")
    assert tlloc.load(tmp_path / "units").members == units.members


def test_ablation_equals_plain_hooks(any_model):
    expected = score_strings(any_model, make_hooks(POSITIONED))
    cached = tlloc.CachedRun(any_model, STRINGS).ablate(POSITIONED, controls=1)
    assert_allclose(cached.ablated.values, expected, **CLOSE)
    assert_allclose(cached.controls[0].values, score_strings(any_model, make_hooks(cached.control_units[0])), **CLOSE)
    assert_allclose(tlloc.ablate(any_model, STRINGS, POSITIONED, controls=0).ablated.values, expected, **CLOSE)
    with tlloc.ablating(any_model, POSITIONED):
        assert_allclose(tlloc.score(any_model, STRINGS).values, expected, **CLOSE)
        assert_allclose(score_strings(any_model, []), expected, **CLOSE)


def test_controls_match_layers_and_positions(model):
    effect = tlloc.ablate(model, STRINGS, POSITIONED)
    for control in effect.control_units:
        assert sorted(replace(unit, index=0) for unit in control) == sorted(
            replace(unit, index=0) for unit in POSITIONED
        )
        assert not control & POSITIONED


def test_steering_gives_each_position_its_amount(model):
    units = Units("L1.N3@1 L1.N3@2 L0.R4@2")
    amounts = dict(zip(units, [4.0, -3.0, 2.0], strict=True))
    effect = tlloc.steer(model, STRINGS, units, scale=2, add=list(amounts.values()), controls=1)
    expected = score_strings(model, make_hooks(units, lambda unit, old: 2 * old + amounts[unit]))
    assert_allclose(effect.ablated.values, expected, **CLOSE)


def test_mean_is_over_all_positions(model):
    units = Units("L1.N3@1 L1.N4@2")
    mean = torch.cat([read_activations(model, text, "neuron", 1)[0, 1:] for text in STRINGS]).mean(0)
    effect = tlloc.ablate(model, STRINGS, units, fill="mean", reference=STRINGS, controls=0)
    assert_allclose(
        effect.ablated.values, score_strings(model, make_hooks(units, lambda unit, old: mean[unit.index])), **CLOSE
    )


def test_resampling(model):
    units = Units("L1.N3@1 L0.H2@2")
    source = "We sing often."
    effect = tlloc.ablate(model, STRINGS, units, fill="resample", reference=[source], controls=0)
    hooks = make_source_hooks(model, units, source)
    assert_allclose(effect.ablated.values, score_strings(model, hooks), **CLOSE)


def test_keep_only_ablates_the_same_unit_at_other_positions(model):
    kept = Units("L0.H1@1 L0.H1@3 L2.H0@3 L1.H2")

    def make_hook(layer):
        def keep_units(activation):
            is_kept = torch.zeros_like(activation, dtype=torch.bool)
            is_kept[:, 0] = True
            for unit in kept.where(lambda unit: unit.layer == layer):
                is_kept[0, slice(None) if unit.position is None else unit.position, unit.index] = True
            activation.mul_(is_kept)

        return "head", layer, keep_units

    effect = tlloc.ablate(model, STRINGS, kept, keep_only=True, controls=1)
    assert_allclose(effect.ablated.values, score_strings(model, list(map(make_hook, range(3)))), **CLOSE)


def test_region_equals_the_positions_argument(model):
    subjects = [{"subject": "The pilots", "rest": " are late."}, {"subject": "The old pilot", "rest": " is late."}]
    texts = Texts.from_regions(subjects)
    for region in ("subject", "subject:last"):
        expected = tlloc.ablate(model, texts, "L0.H1 L1.N3", positions=region, controls=0)
        actual = tlloc.ablate(model, texts, f"L0.H1@{region} L1.N3@{region}", controls=0)
        assert_allclose(actual.ablated.values, expected.ablated.values, **CLOSE)


def test_patch_equals_plain_hooks(model):
    pairs = tlloc.Pairs(["The pilot is ~"], ["The are is ~"], [(" are", " is")])
    units = Units("L0.H1@2 L1.N3@3 L1.R5@2")

    def compute_margin(hooks):
        right, wrong = (score_with_edits(model, pairs.bad[0] + answer, hooks) for answer in pairs.answers[0])
        return right - wrong

    hooks = make_source_hooks(model, units, pairs.good[0])
    patching = tlloc.CachedRun(model, pairs).patch(units)
    assert_allclose(patching.changes.ravel(), [compute_margin(hooks) - compute_margin([])], **CLOSE)


def test_generation_edits_the_prompt_position_only(model):
    tokens = encode_text(model, "The pilots are")
    position = tokens.shape[1] - 1

    def add_amount(activation, hook):
        activation = activation.clone()
        activation[0, position, 5] += 30
        return activation

    with torch.no_grad():
        for _ in range(5):
            logits = model.run_with_hooks(tokens, fwd_hooks=[(f"blocks.0.{HOOKS['resid']}", add_amount)])
            tokens = torch.cat([tokens, logits[:, -1].argmax(-1, keepdim=True)], dim=1)
    expected = model.tokenizer.decode(tokens[0, position + 1 :])
    with tlloc.steering(model, "L0.R5@-1", add=30):
        assert tlloc.generate(model, "The pilots are", 5) == expected
    with tlloc.steering(model, "L0.R5", add=30, positions=-1):
        assert tlloc.generate(model, "The pilots are", 5) != expected


@pytest.mark.parametrize(
    ("units", "options", "message"),
    [
        ("L0.H1@40", {}, "40"),
        ("L0.H1@subject", {}, "subject"),
        ("L0.H1@2", {"positions": 3}, "L0.H1@2 has a position of its own.*positions="),
        ("L0.H1@", {}, "'L0.H1@' is not a unit"),
    ],
)
def test_bad_position_is_refused(model, units, options, message):
    with pytest.raises(InputError, match=message):
        tlloc.ablate(model, STRINGS, units, **options)


@pytest.mark.parametrize("units", ["L1.N3@-2 L1.N3@2", "L1.N3 L1.N3@2"])
def test_steering_one_token_twice_is_refused(model, units):
    texts = Texts([[5, 6, 7]])
    with pytest.raises(InputError, match="edited twice"):
        tlloc.steer(model, texts, units, add=1)
    with pytest.raises(InputError, match="edited twice"), tlloc.steering(model, units, add=1):
        pass
    once, twice = (tlloc.ablate(model, texts, names, controls=0) for names in (units.split()[0], units))
    assert_allclose(twice.ablated.values, once.ablated.values, **CLOSE)


@pytest.mark.parametrize("options", [{"by_position": True}, {"by_region": True}, {"by_region": "last"}], ids=str)
def test_top_of_a_sweep_by_position_has_its_value(model, options):
    run = tlloc.CachedRun(model, tlloc.Pairs(["The pilot is ~ ^"], ["The are is ~ ^"], [(" are", " is")]))
    sweep = run.patch(site="head", **options)
    best = sweep.top(n=1, by_position=True)
    assert best.without_positions() == sweep.top(n=1)
    assert_allclose(run.patch(best).values, sweep.values.max(), **CLOSE)
    assert "inf" not in repr(sweep)
    assert "cannot be told from zero" not in repr(sweep)


def test_overlap_with_units_without_positions_is_refused():
    with pytest.raises(InputError, match="without_positions"):
        tlloc.overlap({"first": "L0.H1@2", "second": "L0.H1"})
