"""Random SAEs with the configurations of published gpt2 releases equal SAELens' encode and decode in plain hooks."""

import numpy as np
import pytest
import torch
from hook_reference import encode_text
from numpy.testing import assert_allclose

import tlloc
from tlloc import CachedRun, InputError, Pairs, Units
from tlloc.scoring.model_context import ModelContext

sae_lens = pytest.importorskip("sae_lens")
pytestmark = pytest.mark.filterwarnings("ignore:\\nThis SAE")

TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}
PROMPTS = Pairs(["The dogs by the door", "The cats by a door"], ["The dog by the door", "The cat by a door"])
CENTRED = {"center_writing_weights": True}
PROCESSED = CENTRED | {"center_unembed": True, "fold_ln": True, "fold_value_biases": True}
TOP_K = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 12}}

# The hook and the width of each SAE, and the configuration that they share.
RELEASES = {
    "hook-z-kk": (
        [("blocks.0.attn.hook_z", 24), ("blocks.1.attn.hook_z", 48), ("blocks.2.attn.hook_z", 24)],
        {"model_from_pretrained_kwargs": PROCESSED},
    ),
    "resid-post-v5": (
        [(f"blocks.{layer}.hook_resid_post", 24) for layer in range(3)],
        TOP_K | {"normalize_activations": "layer_norm"},
    ),
    "res-jb": (
        [*((f"blocks.{layer}.hook_resid_pre", 24) for layer in range(3)), ("blocks.2.hook_resid_post", 24)],
        {"model_from_pretrained_kwargs": CENTRED},
    ),
    "rescaled": ([("blocks.0.hook_mlp_out", 24)], {"normalize_activations": "constant_norm_rescale"}),
    "one-activation": ([("blocks.0.hook_resid_post", 24), ("blocks.1.hook_resid_pre", 24)], {}),
}


def make_saes(model, release):
    from sae_lens.loading.pretrained_sae_loaders import handle_config_defaulting

    hooks, options = RELEASES[release]
    saes = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        for hook_name, width in hooks:
            config = {"d_in": 32, "d_sae": width, "hook_name": hook_name, "model_name": model.cfg.model_name}
            sae = sae_lens.SAE.from_dict(handle_config_defaulting(config | options))
            for weight in sae.parameters():
                weight.normal_(std=0.15)
            if options.get("model_from_pretrained_kwargs") == CENTRED:
                sae.W_dec -= sae.W_dec.mean(1, keepdim=True)  # as training on centred activations leaves it
            saes.append(sae.to(model.cfg.device))
    return saes


class Reference:
    """The model on which the SAEs were trained, run one text at a time with an SAE and its error term in each hook."""

    def __init__(self, model, saes):
        self.model = model
        self.saes = saes

    def run(self, text, edit=lambda layer, features: features):
        """Return the text's log-probability and each SAE's edited features."""
        features = []

        def make_hook(layer, sae):
            def hook(x, hook):
                clean = x.detach()
                reconstruction = sae.decode(sae.encode(clean)).detach()
                features.append(edit(layer, sae.encode(clean).detach().requires_grad_()))
                return x + sae.decode(features[-1]) - reconstruction

            return hook

        tokens = encode_text(self.model, text)
        hooks = [(sae.cfg.metadata.hook_name, make_hook(layer, sae)) for layer, sae in enumerate(self.saes)]
        logits = self.model.run_with_hooks(tokens, fwd_hooks=hooks)
        return logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).sum(), features

    def score(self, texts, units, compute_values):
        """Score each text with `units` set to `compute_values(layer, features)` everywhere but at BOS."""

        def edit(layer, features):
            indices = [unit.index for unit in units if unit.layer == layer]
            edited = features.detach().clone()
            edited[0, 1:, indices] = compute_values(layer, features.detach())[0, 1:, indices]
            return edited

        return [self.run(text, edit)[0].item() for text in texts]


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def saes(model, release):
    return make_saes(model, release)


@pytest.fixture
def reference(model, saes, get_model_directory, hooked):
    if not saes[0].cfg.metadata.model_from_pretrained_kwargs:
        return Reference(model, saes)
    processed = tlloc.load_model(get_model_directory("gpt2"), hooked=hooked)
    if hooked:
        processed.process_weights_(fold_ln=True, center_writing_weights=True, center_unembed=True)
        processed.load_state_dict(processed.fold_value_biases(processed.state_dict()), strict=False)
    else:
        processed.enable_compatibility_mode(disable_warnings=True)
    return Reference(processed, saes)


@pytest.fixture
def units(saes):
    """A third of each SAE's features, with the later SAEs first."""
    names = [f"L{layer}.F{index}" for layer, sae in enumerate(saes) for index in range(0, sae.cfg.d_sae, 3)]
    return Units(names[::-1]).with_sae(saes)


def test_features_equal_encode(model, saes, reference):
    captured = tlloc.capture(model, PROMPTS, saes).good
    for row, text in enumerate(PROMPTS.good):
        for layer, features in enumerate(reference.run(text)[1]):
            expected = np.pad(features[0, -1].tolist(), (0, captured.shape[2] - features.shape[2]))
            assert_allclose(captured[row, layer], expected, **TOLERANCE)


def test_ablation_and_steering_equal_decode(model, reference, units):
    expected = reference.score(PROMPTS.good, units, lambda layer, features: 0 * features)
    assert_allclose(tlloc.ablate(model, PROMPTS, units, controls=1).ablated.good, expected, **TOLERANCE)
    assert_allclose(CachedRun(model, PROMPTS).ablate(units, controls=0).ablated.good, expected, **TOLERANCE)
    with tlloc.ablating(model, units):
        assert_allclose(tlloc.score(model, PROMPTS).good, expected, **TOLERANCE)
    expected = reference.score(PROMPTS.good, units, lambda layer, features: 2 * features + 0.5)
    assert_allclose(tlloc.steer(model, PROMPTS, units, scale=2, add=0.5).ablated.good, expected, **TOLERANCE)


def test_mean_fill_equals_decode(model, reference, units):
    by_text = [reference.run(text)[1] for text in PROMPTS.good + PROMPTS.bad]
    means = [torch.cat([f[0, 1:] for f in features]).mean(0).detach() for features in zip(*by_text, strict=True)]
    expected = reference.score(PROMPTS.good, units, lambda layer, features: means[layer].expand_as(features))
    result = tlloc.ablate(model, PROMPTS, units, fill="mean", reference=PROMPTS, controls=0)
    assert_allclose(result.ablated.good, expected, **TOLERANCE)


def test_patching_equals_decode(model, reference, units):
    good = "The 1 by the door"
    bad = "The 2 by the door"
    answers = (" are", " is")

    def score_patched(answer):
        source = reference.run(good + answer)[1]
        return reference.score([bad + answer], units, lambda layer, features: source[layer].detach())[0]

    result = CachedRun(model, Pairs([good], [bad], [answers])).patch(units)
    assert_allclose(result.changes[0, 0] + result.intact.bad[0], np.subtract(*map(score_patched, answers)), **TOLERANCE)


def test_attribution_equals_features_times_gradients(model, saes, reference):
    values = tlloc.attribute(model, PROMPTS, saes).values
    expected = np.zeros_like(values)
    for sign, texts in ((1, PROMPTS.good), (-1, PROMPTS.bad)):
        for text in texts:
            score, features = reference.run(text)
            for layer, gradient in enumerate(torch.autograd.grad(score, features)):
                effects = (features[layer] * gradient)[0, 1:].sum(0).tolist()
                expected[layer, : len(effects)] += sign * np.array(effects) / len(PROMPTS)
    assert_allclose(values, expected, **TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "pythia", "qwen2"])
def test_value_biases_are_folded_in_other_families(load, get_model_directory, family):
    saes = make_saes(load(family), "hook-z-kk")[:1]
    processed = tlloc.load_model(get_model_directory(family))
    processed.enable_compatibility_mode(disable_warnings=True)
    tokens = torch.tensor([ModelContext(load(family), tlloc.DEFAULT).tokenizer.encode(PROMPTS.good)[0]])
    z = processed.run_with_cache(tokens.to(processed.cfg.device))[1]["blocks.0.attn.hook_z"]
    expected = saes[0].encode(z)[0, -1].tolist()
    assert_allclose(tlloc.capture(load(family), PROMPTS, saes).good[0, 0], expected, **TOLERANCE)


def test_padding_of_a_narrower_sae_is_not_a_unit(model, pairs):
    saes = make_saes(model, "hook-z-kk")
    names = {f"L{layer}.F{index}" for layer, sae in enumerate(saes) for index in range(sae.cfg.d_sae)}
    activations = tlloc.capture(model, pairs, saes)
    ranking = activations.contrast()
    assert len(ranking.top(percent=25)) == len(names) // 4
    assert sorted(ranking.to_frame()["unit"]) == sorted(names)
    assert {column for column in activations.to_frame() if ".F" in column} == names
    assert set(tlloc.compare(ranking, ranking, n=5).to_frame()["unit"]) == names
    assert {name for units in tlloc.random_controls(ranking.top(n=20), 5) for name in units.names} <= names
    assert set(tlloc.stability(activations, n=5, resamples=5).to_frame()["unit"]) <= names
    kept = ranking.top(n=5)
    others = Units(names - set(kept.names)).with_sae(saes)
    assert_allclose(
        tlloc.ablate(model, PROMPTS, kept, keep_only=True, controls=0).ablated.good,
        tlloc.ablate(model, PROMPTS, others, controls=0).ablated.good,
        **TOLERANCE,
    )
    with pytest.raises(InputError, match=r"has no unit L0\.F30"):
        tlloc.ablate(model, PROMPTS, Units("L0.F30").with_sae(saes))


def test_saved_features_keep_their_layer_numbers(model, pairs, tmp_path):
    saes = make_saes(model, "res-jb")
    ranking = tlloc.localize(model, pairs, saes)
    units = ranking.top(n=40).where(lambda unit: unit.layer == 3)
    units.save(tmp_path / "units.safetensors")
    loaded = tlloc.load(tmp_path / "units.safetensors")
    # The last SAE alone would be numbered 2.
    attached = loaded.with_sae(saes[-1]).with_sae(saes[:-1])
    assert_allclose(*(tlloc.ablate(model, PROMPTS, u, controls=0).ablated.good for u in (attached, units)))
    assert ranking.plot().layout.yaxis.range[1] > 3
    with pytest.raises(InputError, match="two SAEs"):
        units | tlloc.localize(model, pairs, saes[-1]).top(n=1)


def test_normalized_sae_can_be_inspected_between_the_users_encode_and_decode(model, pairs):
    sae = make_saes(model, "resid-post-v5")[1]
    x = torch.linspace(-1, 3, 64, device=model.cfg.device).reshape(2, 32)
    expected = sae(x)
    features = sae.encode(x)
    unit = tlloc.localize(model, pairs, sae).top(n=1)
    assert unit.names[0] in tlloc.inspect(model, pairs, unit, benchmark={}).summary
    assert torch.equal(sae.decode(features), expected)


def test_unfolded_normalization_is_refused(model):
    (sae,) = make_saes(model, "rescaled")
    sae.cfg.normalize_activations = "expected_average_only_in"
    with pytest.raises(InputError, match="expected_average_only_in"):
        tlloc.capture(model, PROMPTS, sae)
