"""A unit's page on `Texts` equals plain Hugging Face, and claims nothing on null data."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from samples import CLOSE
from scipy.stats import ttest_1samp

import tlloc
from tlloc import InputError, Texts
from tlloc.inspection.classes import find_preference, list_partitions

STRINGS = ["The pilots are late.", "The pilots", "The teachers near the old gate that the farmer painted", "It"]
REGIONS = [
    {"subject": "The pilots", "rest": " are late."},
    {"subject": "It", "rest": ""},
    {"subject": "The gate", "rest": " is old."},
]


def render_all(page):
    return " ".join([repr(page), page._repr_html_(), page.plot().to_json(), page.to_frame().to_csv()])


@pytest.mark.parametrize("name", ["L1.N5", "L1.H2", "L2.R3"])
def test_activations_and_effect_equal_plain_hooks(model, get_reference_model, name):
    reference_model = get_reference_model("gpt2")
    unit = tlloc.Unit.parse(name)
    page = tlloc.inspect(model, STRINGS, name)
    expected = [reference_model.read_units(text, unit.site)[:, unit.layer, unit.index] for text in STRINGS]
    for example, values in zip(page.examples, expected, strict=True):
        assert_allclose(example.values, values, **CLOSE)
    assert_allclose(page.to_frame()["activation"], [values[1:].mean() for values in expected], **CLOSE)

    top = int(np.argmax([values[1:].max() for values in expected]))
    token = reference_model.tokenizer.decode(reference_model.encode_text(STRINGS[top])[1 + expected[top][1:].argmax()])
    assert f"most active on “{token.strip()}”" in page.summary

    drops = reference_model.compute_scores(STRINGS) - reference_model.compute_scores(STRINGS, units=[unit])
    low, high = ttest_1samp(drops, 0).confidence_interval()
    assert_allclose(page.effect.difference_drop_interval, (low, high), atol=1e-3)
    assert ("no clear mean effect" in page.summary) == (low < 0 < high)
    assert "ccuracy" not in page.summary


def test_one_prompt_has_an_exact_effect_and_no_interval(load, get_reference_model):
    reference_model = get_reference_model("gpt2")
    prompt = Texts.from_regions([{"subject": "The pilots", "rest": " near the gate"}], [" are"])
    page = tlloc.inspect(load("gpt2"), prompt, "L1.H2")
    start = len(reference_model.encode_text(prompt.texts[0])) - 1
    intact, ablated = (
        reference_model.compute_log_probs(prompt.texts[0] + " are", units=units)[start:].sum()
        for units in ((), [page.unit])
    )
    verb, amount = re.search(r"(lowers|raises) the log-probability of the answer by (\S+) nats", page.summary).groups()
    assert float(amount) * (1 if verb == "lowers" else -1) == pytest.approx(intact - ablated, rel=0.01)
    assert "Greedy decoding gives the answer neither with nor without it." in page.summary
    assert page.pooling == page.by_region.names[np.abs(page.by_region.effects[:, 0]).argmax()]
    for text in (page._repr_html_(), tlloc.inspect(load("gpt2"), prompt[[0, 0]], "L1.H2")._repr_html_()):
        assert not re.search(r"95% CI|\binf\b|\bnan\b|ccuracy", text)


@torch.no_grad()
def test_attention_and_promoted_tokens_are_those_of_the_read_token(load, get_reference_model):
    reference_model = get_reference_model("gpt2")
    page = tlloc.inspect(load("gpt2"), STRINGS[2], "L1.H2")
    tokens = reference_model.encode_text(STRINGS[2])
    query = 1 + reference_model.read_units(STRINGS[2], "head")[1:, 1, 2].argmax()
    row = reference_model.model(torch.tensor([tokens]), output_attentions=True).attentions[1][0, 2, query]
    query_token, key_token = (
        reference_model.tokenizer.decode(tokens[i]).strip() for i in (query, 1 + row[1:].argmax())
    )
    expected = f"From “{query_token}”, {row[1:].max():.0%} of its attention goes to “{key_token}”, and {row[0]:.0%}"
    assert expected in page.summary

    head_output = torch.tensor(reference_model.read_features(STRINGS[2], "head")[query, 1, 16:24])
    residual = head_output @ reference_model.blocks[1].attn.c_proj.weight[16:24]
    logits = reference_model.model.lm_head.weight @ (
        (residual - residual.mean()) * reference_model.model.transformer.ln_f.weight
    )
    assert page.promoted[0][0] == reference_model.tokenizer.decode(logits.argmax())


def test_regions_equal_separate_ablations(model, get_reference_model):
    texts = Texts.from_regions(REGIONS)
    page = tlloc.inspect(model, texts, "L1.H2", pooling="rest")
    for name, effects in zip(page.by_region.names, page.by_region.effects, strict=True):
        effect = tlloc.ablate(model, texts, "L1.H2", positions=name, controls=0)
        assert_allclose(effects, (effect.difference_drop, *effect.difference_drop_interval), atol=1e-3)
    expected = get_reference_model("gpt2").read_last_token_units(texts[[0, 2]], "head")[:, 1, 2]
    assert_allclose(page.activations, expected, **CLOSE)
    assert_allclose(page.by_region.activations[1], [expected.mean()], **CLOSE)
    assert page.provenance.left_out == 1


@pytest.mark.parametrize("name", ["L1.N5", "L1.H2"])
@pytest.mark.parametrize(
    "texts",
    [
        "It <b>is",
        [[80, 81, 82], [300, 7]],
        Texts.from_regions(REGIONS, [("are", "is")] * 3),
        Texts([f"The {n} pilots" for n in range(40)], ["are"] * 40, metadata={"activation": ["<b>x", "y"] * 20}),
        Texts(STRINGS[:3], score_positions=-1),
    ],
    ids=["string", "ids", "regions", "metadata", "score_positions"],
)
def test_displays_have_no_sides_and_survive_saving(load, texts, name, tmp_path):
    page = tlloc.inspect(load("gpt2"), texts, name)
    page.save(tmp_path / "page")
    displayed = render_all(tlloc.load(tmp_path / "page"))
    assert displayed == render_all(page)
    assert not re.search(r"\b(good|bad|pairs?|preference|nan|inf)\b", displayed)
    assert not re.search("<b>(is|x)", page._repr_html_() + page.plot().to_json())
    with pytest.raises(InputError, match="minimal pairs"):
        _ = page.effect_size


def test_page_of_a_masked_model(load):
    page = tlloc.inspect(load("bert"), STRINGS, "L1.H2")
    assert page.effect.difference_drop == tlloc.ablate(load("bert"), STRINGS, "L1.H2", controls=0).difference_drop
    assert "Attention on one text" in page._repr_html_()


def test_unit_without_output_weights_has_no_effect(fresh):
    with torch.no_grad():
        fresh.blocks[1].mlp.W_out[5] = 0
    summary = tlloc.inspect(fresh, STRINGS, "L1.N5").summary
    assert "by under 0.001 nats in every case" in summary
    assert "promotes" not in summary


def test_planted_class_is_reported(load, pairs):
    texts = Texts(sorted(set(pairs.good)))
    activations = tlloc.inspect(load("gpt2"), texts, "L1.R3").activations
    is_high = activations > np.median(activations)
    metadata = {"noise": np.arange(len(texts)) % 2, "level": [None, *np.where(is_high, "high", "low")[1:]]}
    page = tlloc.inspect(load("gpt2"), replace(texts, metadata=metadata), "L1.R3")
    assert "higher on texts whose level is high than on texts whose level is low" in page.summary
    assert page.preference.means[0] == pytest.approx(activations[1:][is_high[1:]].mean())
    assert {trace.name for trace in page.plot().data} == set(page.preference.classes)


@pytest.mark.parametrize(("class_size", "copy_count"), [(2, 1), (20, 1), (20, 10)])
def test_random_classes_are_not_reported(class_size, copy_count):
    rng = np.random.default_rng(0)
    metadata = {f"c{i}": np.tile(rng.permutation(40) < class_size, copy_count) for i in range(5)}
    texts = Texts([f"Text {i}" for i in range(40)] * copy_count, metadata=metadata)
    samples = (np.tile(rng.normal(size=40), copy_count) for _ in range(100))
    assert sum(find_preference(list_partitions(texts, sample)) is not None for sample in samples) <= 1


@pytest.mark.parametrize("position", [2, -1, "subject"])
def test_unit_at_a_position_is_read_and_ablated_there(model, get_reference_model, position):
    reference_model = get_reference_model("gpt2")
    texts = Texts.from_regions([REGIONS[0], REGIONS[2]], [(" are", " is")] * 2)
    page = tlloc.inspect(model, texts, f"L1.N5@{position}")
    for index, (text, regions) in enumerate(zip(texts, (REGIONS[0], REGIONS[2]), strict=True)):
        positions = (
            list(range(1, len(reference_model.encode_text(regions["subject"]))))
            if position == "subject"
            else [position]
        )

        def zero_neuron(x, positions=positions):
            x = x.clone()
            x[0, positions, 5] = 0
            return x

        assert_allclose(
            page.activations[index], reference_model.read_units(text, "neuron")[positions[-1], 1, 5], **CLOSE
        )
        margin = reference_model.compute_margin(text, (" are", " is"), {("neuron", 1): zero_neuron})
        assert_allclose(page.effect.ablated.values[index], margin, **CLOSE)
    assert page.most[0].pooled == page.activations.max()
    assert page._repr_html_().count("token read") == len(texts)


def test_positions_on_pairs_at_the_end_and_out_of_range(load, pairs, tmp_path):
    model = load("gpt2")
    page = tlloc.inspect(model, pairs[:6], "L1.H2@2")
    assert_allclose(page.good, tlloc.capture(model, pairs[:6], "head", pooling=2).good[:, 1, 2], **CLOSE)
    expected = tlloc.ablate(model, pairs[:6], "L1.H2", positions=2, controls=0)
    assert_allclose(page.effect.ablated.difference, expected.ablated.difference, **CLOSE)
    page.save(tmp_path / "page")
    assert render_all(tlloc.load(tmp_path / "page")) == render_all(page)

    page = tlloc.inspect(model, STRINGS[0], "L1.H2@-1")
    assert page.effect is None
    assert "needs answers" in render_all(page)
    with pytest.raises(InputError, match="30 is past the end"):
        tlloc.inspect(model, STRINGS, "L1.N5@30")
    with pytest.raises(InputError, match="pooling='last' conflicts"):
        tlloc.inspect(model, STRINGS, "L1.N5@1", pooling="last")


def test_chats(fresh):
    fresh.tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    chats = Texts([[{"role": "user", "content": text}] for text in STRINGS], ["are"] * len(STRINGS))
    page = tlloc.inspect(fresh, chats, "L1.H2")
    assert "".join(page.examples[0].tokens).endswith(f"user: {STRINGS[0]}\nassistant:")
    assert_allclose(page.effect.intact.values, tlloc.score(fresh, chats).values, **CLOSE)
    assert "Accuracy (greedy decoding gives the answer)" in render_all(page)


def test_direction(load, get_reference_model):
    vector = np.eye(32)[3]
    page = tlloc.inspect(load("gpt2"), STRINGS, tlloc.Direction.from_vector(vector, layer=1), pooling="last")
    assert_allclose(
        page.activations, get_reference_model("gpt2").read_last_token_units(STRINGS, "resid")[:, 1, 3], **CLOSE
    )
    assert not re.search(r"\b(good|bad)\b", render_all(page))


def test_attention_panel_of_a_long_text_is_bounded(load):
    html = tlloc.inspect(load("gpt2"), list(range(50, 100)), "L1.H2", pooling=30)._repr_html_()
    assert html.count("<details") == 24
    assert html.count("<details open") == 1


@pytest.mark.parametrize("version", [1, 2, 3])
def test_page_of_an_earlier_format_version_renders(version):
    page = tlloc.load(Path(__file__).parents[1] / "formats" / str(version) / "inspection.safetensors")
    assert (len(page.good), len(page.bad)) == (len(page.pairs.good), len(page.pairs.bad))
    assert "Attention on one text" in render_all(page)
