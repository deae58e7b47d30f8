"""Features of a small SAE that SAELens trains here equal SAELens' own hooks, with the error term."""

import copy

import numpy as np
import pytest
import torch
from hook_reference import HOOKS, read_activations, score_with_edits
from numpy.testing import assert_allclose
from samples import CLOSE, PROMPTS

import tlloc
from tlloc import CachedRun, InputError, Units

sae_lens = pytest.importorskip("sae_lens")
pytestmark = pytest.mark.filterwarnings("ignore:.*(use_error_term|model_from_pretrained_kwargs)", "ignore:\\nThis SAE")

KINDS = {
    "standard": (sae_lens.StandardTrainingSAE, sae_lens.StandardTrainingSAEConfig, {"l1_coefficient": 0.1}),
    "topk": (sae_lens.TopKTrainingSAE, sae_lens.TopKTrainingSAEConfig, {"k": 8}),
}


def train_sae(model, pairs, directory, site="resid", layer=1, kind="standard"):
    from sae_lens.saes.sae import SAEMetadata, TrainStepInput

    inputs = torch.cat([read_activations(model, text, site, layer)[0].flatten(1) for text in pairs.good[:20]])
    metadata = SAEMetadata(model_name=model.cfg.model_name, hook_name=f"blocks.{layer}.{HOOKS[site]}")
    cls, config, options = KINDS[kind]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        reshape = "hook_z" if site == "head" else "none"
        sae = cls(config(d_in=inputs.shape[1], d_sae=64, metadata=metadata, reshape_activations=reshape, **options))
        optimizer = torch.optim.Adam(sae.parameters(), lr=0.01)
        for step in range(30):
            optimizer.zero_grad()
            sae.training_forward_pass(TrainStepInput(inputs, {"l1": 0.1}, None, step, False)).loss.backward()
            optimizer.step()
    sae.save_inference_model(directory)
    return sae_lens.SAE.load_from_disk(directory)


def make_sae_edits(sae, site, change):
    """Return an edit that runs `sae` with its error term and applies `change` to the features in place."""

    def on_features(features, hook):
        change(features := features.clone())
        return features

    def hook(x):
        sae_copy = copy.deepcopy(sae)
        sae_copy.use_error_term = True
        x.copy_(sae_copy.run_with_hooks(x.clone(), fwd_hooks=[("hook_sae_acts_post", on_features)]))

    return [(site, 1, hook)]


@pytest.mark.parametrize(("site", "kind"), [("resid", "standard"), ("neuron", "topk"), ("head", "standard")])
def test_features_in_every_function(load, pairs, tmp_path, site, kind):
    model = load("gpt2")
    subset = pairs[:4]
    sae = train_sae(model, pairs, tmp_path, site, kind=kind)
    expected = [sae.encode(read_activations(model, text, site, 1))[0].detach() for text in subset.good]
    assert_allclose(tlloc.capture(model, subset, sae).good[:, 0], [features[-1] for features in expected], **CLOSE)
    assert_allclose(
        tlloc.localize(model, pairs, sae).values, tlloc.capture(model, pairs, sae).contrast().values, atol=1e-3
    )

    ranking = tlloc.attribute(model, subset, sae)
    units = ranking.top(n=3)
    indices = [unit.index for unit in units]
    assert units.names[0] == f"L1.F{indices[0]}"

    def compute_scores(texts, scale, feature_indices=indices):
        def change(features):
            features[0, 1:, feature_indices] *= scale

        return np.array([score_with_edits(model, text, make_sae_edits(sae, site, change)) for text in texts])

    for effect in (tlloc.ablate(model, subset, units), CachedRun(model, subset).ablate(units)):
        assert_allclose(effect.ablated.good, compute_scores(subset.good, 0), **CLOSE)
    assert effect.damage != 0
    assert_allclose(tlloc.steer(model, subset, units, scale=3).ablated.bad, compute_scores(subset.bad, 3), **CLOSE)
    with tlloc.ablating(model, units):
        assert_allclose(tlloc.score(model, subset).good, effect.ablated.good, **CLOSE)
    gap = [
        (compute_scores(subset.good, s, indices[:1]) - compute_scores(subset.bad, s, indices[:1])).mean()
        for s in (1.02, 0.98)
    ]
    assert ranking.values.max() == pytest.approx(np.subtract(*gap) / 0.04, rel=0.03)
    assert tlloc.check_estimates(model, subset, ranking, n=2).actual.any()
    assert tlloc.ablate(model, subset, units, fill="mean").ablated.good.any()

    all_features = Units([f"L1.F{i}" for i in range(64)]).with_sae(sae)
    (good, bad) = next(iter(PROMPTS))

    def score_patched(answer):
        source_values = sae.encode(read_activations(model, good + answer, site, 1)).detach()
        return score_with_edits(
            model, bad + answer, make_sae_edits(sae, site, lambda features: features.copy_(source_values))
        )

    result = CachedRun(model, PROMPTS[:1]).patch(all_features)
    assert result.changes[0, 0] + result.intact.bad[0] == pytest.approx(
        np.subtract(*map(score_patched, PROMPTS.answers[0])), abs=1e-4
    )
    assert f"L1.F{indices[0]}" in tlloc.inspect(model, pairs, units[:1], benchmark={}).summary


def test_several_saes_and_saved_features(load, pairs, tmp_path):
    model = load("gpt2")
    saes = [train_sae(model, pairs, tmp_path / str(layer), layer=layer) for layer in (2, 0)]
    ranking = tlloc.localize(model, pairs, saes)
    assert_allclose(ranking.values[1], tlloc.localize(model, pairs, saes[0]).values[0], atol=1e-4)
    assert {unit.layer for unit in ranking.top(n=40)} == {0, 2}
    assert ranking.plot().data
    ranking.top(n=3).save(tmp_path / "u.safetensors")
    loaded = tlloc.load(tmp_path / "u.safetensors")
    assert loaded == ranking.top(n=3)
    assert saes[0].get_name() in repr(loaded)
    with pytest.raises(InputError, match="with_sae"):
        tlloc.ablate(model, pairs, loaded)
    actual, expected = (
        tlloc.ablate(model, pairs, units).ablated.good for units in (loaded.with_sae(saes), ranking.top(n=3))
    )
    assert (actual == expected).all()
    with pytest.raises(InputError, match="two SAEs"):
        loaded.with_sae(train_sae(model, pairs[5:], tmp_path / "other", layer=2))


def test_sae_trained_on_centred_weights_reads_centred_activations(get_model_directory, load, pairs, tmp_path):
    processed = tlloc.load_model(get_model_directory("gpt2"))
    processed.enable_compatibility_mode(disable_warnings=True)
    sae = train_sae(processed, pairs, tmp_path)
    sae.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    expected = [sae.encode(read_activations(processed, text, "resid", 1))[0, -1].detach() for text in pairs.good[:4]]
    assert_allclose(tlloc.capture(load("gpt2"), pairs[:4], sae).good[:, 0], expected, atol=1e-3)
    with pytest.raises(InputError, match="processed the weights"):
        tlloc.localize(processed, pairs, sae)


def test_invalid_input_is_refused(load, pairs, tmp_path):
    model = load("gpt2")
    sae = train_sae(model, pairs, tmp_path)
    with pytest.raises(InputError, match="was made for"):
        tlloc.localize(load("llama"), pairs, sae)
    with pytest.raises(InputError, match="No SAE is known"):
        tlloc.ablate(model, pairs, "L1.F3")
    sae.cfg.metadata.hook_name = "blocks.1.attn.hook_q"
    with pytest.raises(InputError, match="hook_q"):
        tlloc.localize(model, pairs, sae)
