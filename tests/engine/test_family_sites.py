"""Every family x site x (read, edit, direct effect) equals plain Hugging Face, or is a refusal listed here."""

from functools import partial

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from reference_model import SITES
from samples import CLOSE

import tlloc
from tlloc.core.errors import InputError

ANSWERS = (" is", " are")
# Shared prefixes, unequal lengths, and prompts on both sides of tiny.WINDOW.
PROMPTS = tlloc.Pairs(
    good=["The pilot", "The pilot near the old gate that the farmer painted last night"],
    bad=["The pilots", "The pilot near the gates"],
    answers=[ANSWERS] * 2,
)
TEXTS = PROMPTS.good + PROMPTS.bad
DAMAGE_TEXT = "The pilot is late."  # the default text would take most of the time

HOOKED_FAMILIES = ("gpt2", "pythia", "llama", "mistral", "phi3", "qwen2", "qwen3", "bloom", "opt", "gptj")
MODELS = [pytest.param((family, False), id=family) for family in tiny.CONFIGS | tiny.UNLISTED] + [
    pytest.param((family, True), id=f"hooked-{family}", marks=pytest.mark.hooked) for family in HOOKED_FAMILIES
]

# Sites that no layer of a family has. Every operation on them is refused.
MISSING_SITES = {("qwen3_moe", "neuron"), *(("mamba", site) for site in SITES if site != "resid")}
# The dense MLP's output is normalized and added to the experts' before mlp_out.
REFUSED_DIRECT_EFFECTS = {("gemma4_moe", "neuron"): "MLP neurons of block 0 do not sum to their sublayer's output"}

pytestmark = pytest.mark.parametrize("site", SITES)


@pytest.fixture(scope="module", params=MODELS)
def family_run(request, load, get_reference_model):
    family, hooked = request.param
    model = load(family, hooked)
    return family, model, tlloc.CachedRun(model, PROMPTS), get_reference_model(family)


def assert_refused(site, *calls):
    for call in calls:
        with pytest.raises(InputError, match=f"(has no|does not expose its) {tlloc.units.sites.describe_site(site)}"):
            call()


def assert_layers_equal(actual, expected, padding=np.nan):
    """Compare an array with a row for each layer to a dictionary by layer. Cells without a unit hold `padding`."""
    padded = np.full_like(actual, padding)
    for layer, values in expected.items():
        padded[layer, ..., : values.shape[-1]] = values
    assert_allclose(actual, padded, **CLOSE)


def test_read(family_run, site):
    family, model, run, reference_model = family_run
    if (family, site) in MISSING_SITES:
        assert not reference_model.get_layers(site)
        assert_refused(site, partial(tlloc.capture, model, PROMPTS, site), partial(run.activations, site))
        return
    captured = tlloc.capture(model, PROMPTS, site, pooling="last")
    cached = run.activations(site, positions=2).values
    for index, text in enumerate(TEXTS):
        features = reference_model.read(text, site)
        if site == "head":
            features = {layer: x.reshape(len(x), reference_model.n_heads, -1) for layer, x in features.items()}
        side, pair = divmod(index, len(PROMPTS))
        assert_layers_equal(cached[side, pair], {layer: x[2] for layer, x in features.items()})
        units = {layer: np.linalg.norm(x[-1], axis=-1) if site == "head" else x[-1] for layer, x in features.items()}
        assert_layers_equal((captured.good, captured.bad)[side][pair], units, padding=0)


def test_edit(family_run, site):
    family, model, run, reference_model = family_run
    if (family, site) in MISSING_SITES:
        units = [tlloc.Unit(site, 1, 0)]
        assert_refused(site, partial(tlloc.ablate, model, PROMPTS, units), partial(run.steer, units, add=1))
        return
    widths = {layer: x.shape[-1] for layer, x in reference_model.read(TEXTS[0], site).items()}
    counts = {layer: reference_model.n_heads if site == "head" else width for layer, width in widths.items()}
    # The last unit of each layer that has the site. The first layer is edited apart, so that later edits resume.
    units = [tlloc.Unit(site, layer, count - 1) for layer, count in counts.items()]
    ablated_units = units[1:] or units

    def compute_expected(edited_units, positions, scale, add):
        def edit(size, x):
            x = x.clone()
            x[:, positions, -size:] = scale * x[:, positions, -size:] + add
            return x

        hooks = {(site, u.layer): partial(edit, widths[u.layer] // counts[u.layer]) for u in edited_units}
        return [reference_model.compute_margin(text, ANSWERS, hooks) for text in TEXTS]

    intact = compute_expected([], None, 1, 0)
    ablated = compute_expected(ablated_units, slice(1, None), 0, 0)
    steered = compute_expected(units, slice(2, None), -0.5, 0.7)
    steering = {"scale": -0.5, "add": 0.7, "positions": slice(2, None), "controls": 0, "text": DAMAGE_TEXT}
    for effect, expected in (
        (tlloc.ablate(model, PROMPTS, ablated_units, controls=0, text=DAMAGE_TEXT), ablated),
        (run.ablate(ablated_units, controls=0, text=DAMAGE_TEXT), ablated),
        (tlloc.steer(model, PROMPTS, units, **steering), steered),
        (run.steer(units, **steering), steered),
    ):
        assert_allclose([*effect.intact.good, *effect.intact.bad], intact, **CLOSE)
        assert_allclose([*effect.ablated.good, *effect.ablated.bad], expected, **CLOSE)
        assert not np.allclose(expected, intact, rtol=2 * CLOSE["rtol"], atol=2 * CLOSE["atol"])


def test_direct_effect(family_run, site):
    family, _, run, reference_model = family_run
    if (family, site) in MISSING_SITES:
        assert_refused(site, partial(run.direct_effects, site))
        return
    if reason := REFUSED_DIRECT_EFFECTS.get((family, site)):
        with pytest.raises(InputError, match=reason):
            run.direct_effects(site)
        return
    effects = run.direct_effects(site)
    for index, text in enumerate(TEXTS):
        side, pair = divmod(index, len(PROMPTS))
        scores = effects.scores[side, pair]
        assert_layers_equal(scores, reference_model.compute_direct_effects(text, ANSWERS, site))
        total = np.nansum(scores[-1] if site == "resid" else scores)
        total += sum(part[side, pair] for part in effects.other_parts.values())
        assert total == pytest.approx(reference_model.compute_margin(text, ANSWERS, {}), abs=1e-4)
