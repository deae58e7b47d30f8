import numpy as np
import pytest
import torch
from hook_reference import encode_text
from numpy.testing import assert_allclose
from samples import CLOSE, MODELS

import tlloc


@pytest.mark.parametrize("name", ["L1.N5", "L1.H2", "L2.R3", "L0.A1", "L2.M9"])
def test_page_agrees_with_the_other_functions(model, get_reference_model, pairs, name):
    unit = tlloc.Unit.parse(name)
    other = tlloc.load_benchmark("sample")["filler_gap"][:12]
    page = tlloc.inspect(model, pairs, name, benchmark={"other": other}, pooling="last")
    values = tlloc.capture(model, pairs, unit.site).to_frame(name)[name]
    assert_allclose(np.concatenate([page.good, page.bad]), values, **CLOSE)
    peaks = [
        get_reference_model("gpt2").read_units(t, unit.site)[1:, unit.layer, unit.index].max()
        for t in pairs.good + pairs.bad
    ]
    assert_allclose([page.most[0].peak, page.least[0].peak], [max(peaks), min(peaks)], **CLOSE)
    assert_allclose(
        page.examples[1].values,
        get_reference_model("gpt2").read_units(pairs.bad[0], unit.site)[:, unit.layer, unit.index],
        **CLOSE,
    )
    for d, stimuli in ((page.effect_size, pairs), (page.phenomena["other"], other)):
        t = tlloc.localize(model, stimuli, unit.site).values[unit.layer, unit.index]
        assert d == pytest.approx(t * np.sqrt(2 / len(stimuli)), abs=1e-4)
    assert page.effect.difference_drop == tlloc.ablate(model, pairs, name, controls=0).difference_drop
    assert ("Attention between regions" in page._repr_html_()) == (unit.site == "head")


@pytest.mark.parametrize("model_spec", MODELS)
@torch.no_grad()
def test_attention_and_promoted_tokens(load, pairs, model_spec):
    model = load(*model_spec)
    page = tlloc.inspect(model, pairs[:4], "L2.H1", benchmark={})
    _, cache = model.run_with_cache(encode_text(model, pairs.bad[0]))
    assert_allclose(page.attention[1], cache["blocks.2.attn.hook_pattern"][0, 1].cpu(), **CLOSE)
    assert page.promoted[0][1] > 0 > page.suppressed[0][1]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3"])
@torch.no_grad()
def test_amplified_neuron_produces_its_promoted_token(load, pairs, family):
    model = load(family)
    page = tlloc.inspect(model, pairs[:4], "L2.N7", benchmark={})
    hooks = [
        ("blocks.2.mlp.hook_post", lambda x, hook: x.index_fill(-1, torch.tensor([7], device=x.device), 1e4)),
        ("blocks.2.hook_mlp_out", lambda x, hook: 1e3 * x),
    ]
    logits = model.run_with_hooks(encode_text(model, "The"), fwd_hooks=hooks)[0, -1]
    assert model.tokenizer.decode(logits.argmax()) in [token for token, _ in page.promoted[:2]]


def test_unpaired_stimuli_and_html_export(model, pairs, tmp_path):
    page = tlloc.inspect(model, tlloc.Pairs(pairs.good, pairs.bad[:3], paired=False), "L0.N1")
    assert page.effect is None
    assert "filler_gap" in page.phenomena
    page.to_html(tmp_path / "page.html")
    assert "Most activating" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_effects_by_region_equal_regional_ablations(model, pairs):
    subset = pairs[:20]
    page = tlloc.inspect(model, subset, "L1.H2", benchmark={})
    for index, region in enumerate(page.by_region.names[:3]):
        drop = tlloc.ablate(model, subset, "L1.H2", positions=region, controls=0).difference_drop
        assert page.by_region.effects[index, 0] == pytest.approx(drop, abs=1e-4)
    assert_allclose(page.good, tlloc.capture(model, subset, "head", pooling=page.pooling).good[:, 1, 2], **CLOSE)
    assert_allclose(page.by_region.attention.sum(axis=1), 1, atol=1e-5)


def test_summary_reports_only_planted_effects(fresh, pairs):
    with torch.no_grad():
        fresh.blocks[1].mlp.W_out[5] = 0
    summary = tlloc.inspect(fresh, pairs, "L1.N5", benchmark={}).summary
    assert "L1.N5" in summary
    assert "does nothing to this task" in summary
    assert "promotes" not in summary

    direction = tlloc.find_directions(fresh, pairs, label="number")[0, "person"]
    assert (
        "higher on texts whose number is singular" in tlloc.inspect(fresh, pairs, direction, pooling="person").summary
    )


def test_corpus_is_streamed_and_multibyte_characters_are_intact(model, get_reference_model, pairs):
    texts = [*pairs.good, "", "Ключи <b>здесь</b>. " * 30]
    page = tlloc.inspect(model, pairs, "L1.N5", benchmark={}, corpus=({"text": text} for text in texts))
    assert (
        page.in_corpus[0].pooled
        >= max(get_reference_model("gpt2").read_units(t, "neuron")[1:, 1, 5].max() for t in pairs.good) - 1e-4
    )
    russian = tlloc.Pairs(["Ключи <b>здесь</b>", "Ключи там"], ["Ключ <b>здесь</b>", "Ключ там"])
    page = tlloc.inspect(model, russian, "L1.H1", benchmark={})
    assert "".join(page.examples[0].tokens[1:]) == russian.good[0]
    assert page.attention[0].shape == (len(page.examples[0].tokens),) * 2
    assert "<b>здесь" not in page._repr_html_()
