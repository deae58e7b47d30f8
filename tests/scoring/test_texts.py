"""Scores, edits and attributions on `Texts` equal plain Hugging Face."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from samples import CLOSE, MODELS

import tlloc
from tlloc import InputError, Texts

STRINGS = ["The pilots are late.", "The pilots", "The teachers near the old gate that the farmer painted", "It"]


@pytest.fixture(params=MODELS)
def models(request, load, get_reference_model):
    family, is_hooked = request.param
    return load(family, is_hooked), get_reference_model(family)


def score_answer(reference_model, prompt, answer, **ablation):
    return reference_model.compute_log_probs(prompt + answer, **ablation)[
        len(reference_model.encode_text(prompt)) - 1 :
    ].sum()


def test_scores_and_ablations(models):
    model, reference_model = models
    units = tlloc.Units("L0.H1 L1.N4 L2.R3")
    for ablate in (
        lambda texts: tlloc.ablate(model, texts, units, controls=0),
        lambda texts: tlloc.CachedRun(model, texts).ablate(units, controls=0),
    ):
        effect = ablate(STRINGS)
        assert_allclose(effect.intact.values, reference_model.compute_scores(STRINGS), **CLOSE)
        assert_allclose(effect.ablated.values, reference_model.compute_scores(STRINGS, units=units), **CLOSE)

    answers = [" are", " complain loudly", " was", " is"]
    effect = tlloc.ablate(model, Texts(STRINGS, answers), units, controls=0)
    expected = [score_answer(reference_model, *row, units=units) for row in zip(STRINGS, answers, strict=True)]
    assert_allclose(effect.ablated.values, expected, **CLOSE)


def test_kinds_of_answer(model, get_reference_model):
    right, other, wrong = (
        np.array([score_answer(get_reference_model("gpt2"), text, answer) for text in STRINGS])
        for answer in (" are", " complain", " is")
    )
    cases = [
        ("are", right),
        (("are", "is"), right - wrong),
        (["are", "complain"], np.logaddexp(right, other)),
        ((["are", "complain"], "is"), np.logaddexp(right, other) - wrong),
    ]
    for answer, expected in cases:
        scores = tlloc.score(model, Texts(STRINGS, [answer] * len(STRINGS)))
        assert_allclose(scores.values, expected, **CLOSE)
        if isinstance(answer, tuple):
            assert_array_equal(scores.correct, expected > 0)


def test_answer_is_correct_if_it_is_the_greedy_continuation(model, get_reference_model, monkeypatch):
    monkeypatch.setattr("tlloc.scoring.task.PART_TOKENS", 12)
    reference_model = get_reference_model("gpt2")
    ranks = [
        reference_model.model(torch.tensor([reference_model.encode_text(text)])).logits[0, -1].topk(2).indices.tolist()
        for text in STRINGS
    ]
    answers = [ranks[0][0], ranks[1][1], ranks[2][0], ranks[3][1]]
    texts = Texts(STRINGS, answers, exact_answers=True)
    scores = tlloc.score(model, texts)
    assert scores.correct.tolist() == [True, False, True, False]
    assert scores.loss == pytest.approx(-scores.values.mean())
    assert tlloc.score(model, Texts(STRINGS, ranks, exact_answers=True)).accuracy == 1

    for steer in (
        tlloc.CachedRun(model, texts).steer,
        lambda *args, **options: tlloc.steer(model, texts, *args, **options),
    ):
        effect = steer("L2.R0 L2.R1", add=100.0, controls=0)
        assert effect.intact.correct.tolist() == [True, False, True, False]
        assert effect.ablated.accuracy == 0
        assert list(effect.flipped) == [STRINGS[0], STRINGS[2]]


def test_every_token_of_a_long_answer_must_be_greedy(model):
    def is_correct(answer):
        return tlloc.score(model, Texts(prompt, [answer], exact_answers=True)).correct[0]

    tokenize = model.tokenizer
    candidates = [
        (f"The {word}", tlloc.generate(model, f"The {word}", 2))
        for word in ["pilot", "pilots", "gate", "keys", "old", "farmer"]
    ]
    prompt, text = next(
        (p, t) for p, t in candidates if t.isascii() and len(tokenize(t, add_special_tokens=False)["input_ids"]) == 2
    )
    assert is_correct(text)
    assert not is_correct(text + "#")


def test_token_ids_are_not_tokenized_again(model, get_reference_model):
    reference_model = get_reference_model("gpt2")
    ids = [[80, 81, 82, 80, 81], [300, 7]]  # which a tokenizer might merge
    expected = []
    for row in ids:
        tokens = torch.tensor([0, *row])
        expected.append(
            reference_model.model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None]).sum().item()
        )
    assert_allclose(tlloc.score(model, ids).values, expected, **CLOSE)
    for single in (ids[0], np.array(ids[0]), torch.tensor(ids[:1]), [0, *ids[0]]):
        assert_allclose(tlloc.score(model, single).values, expected[:1], **CLOSE)

    prompt = reference_model.encode_text("The pilots")[1:]
    for answer in ("are", ("are", "is")):
        assert tlloc.score(model, Texts([prompt], [answer])).values == pytest.approx(
            tlloc.score(model, Texts("The pilots", answer)).values
        )
    assert tlloc.generate(model, prompt, 4) == tlloc.generate(model, "The pilots", 4)


@pytest.mark.parametrize("positions", [slice(2, None), -1, [1, -1], slice(None, None, 2)], ids=str)
def test_score_positions(model, get_reference_model, positions):
    scores = tlloc.score(model, Texts(STRINGS[:3], score_positions=positions))
    by_token = [np.append(np.nan, get_reference_model("gpt2").compute_log_probs(text)) for text in STRINGS[:3]]
    selected = [np.atleast_1d(values[positions]) for values in by_token]
    assert_allclose(scores.values, list(map(np.nansum, selected)), **CLOSE)
    assert scores.loss == pytest.approx(-np.nanmean(np.concatenate(selected)), rel=1e-5)
    frame = scores.token_log_probabilities()
    assert_allclose(frame["log_probability"], [by_token[row.text][row.position] for row in frame.itertuples()], **CLOSE)


def test_regions(model):
    regions = [{"subject": "The pilots", "rest": " are late."}, {"subject": "It", "rest": ""}]
    effect = tlloc.ablate(model, Texts.from_regions(regions), "L0.H1", positions="rest", controls=0)
    start = len(model.tokenizer("The pilots", add_special_tokens=False)["input_ids"]) + 1
    expected = tlloc.ablate(model, "The pilots are late.", "L0.H1", positions=slice(start, None), controls=0)
    assert_allclose(effect.ablated.values, expected.ablated.values, **CLOSE)
    assert effect.provenance.left_out == 1
    scores = tlloc.score(model, Texts.from_regions(regions[:1], score_positions="rest"))
    assert set(scores.token_log_probabilities()["region"]) == {"rest"}


def test_attribution(models):
    model, reference_model = models
    answers = [" are", " complain loudly", " was", " is"]
    expected = np.zeros((3, 32))
    for prompt, answer in zip(STRINGS, answers, strict=True):
        outputs = []
        handles = [
            block.register_forward_hook(
                lambda m, x, y, outputs=outputs: outputs.append(y[0] if isinstance(y, tuple) else y)
            )
            for block in reference_model.blocks
        ]
        tokens = torch.tensor(reference_model.encode_text(prompt + answer))
        log_probabilities = reference_model.model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        score = log_probabilities.gather(1, tokens[1:, None])[len(reference_model.encode_text(prompt)) - 1 :].sum()
        for handle in handles:
            handle.remove()
        gradients = torch.autograd.grad(score, outputs)
        expected += (
            torch.stack([(x * g)[0, 1:].sum(0) for x, g in zip(outputs, gradients, strict=True)]).detach().numpy()
        )
    assert_allclose(tlloc.attribute(model, Texts(STRINGS, answers)).values, expected / len(STRINGS), atol=2e-4)


@pytest.mark.parametrize("answers", [None, ["are"] * 4, [("are", "is")] * 4, [["are", "were"]] * 4], ids=str)
def test_results_display_plot_and_save(load, answers, tmp_path):
    model = load("gpt2")
    texts = Texts(STRINGS, answers, metadata={"index": range(4)}, name="<b>mine")
    ranking = tlloc.attribute(model, texts, "neuron")
    effect = tlloc.ablate(model, texts, ranking.top(n=3), fill="mean", text="It is late.")
    curve = tlloc.dose_curve(model, texts[:1], ranking, [1, 2], fill="resample", text="It is late.")
    check = tlloc.check_estimates(model, texts, ranking, n=3)
    assert effect.difference_drop == pytest.approx((effect.intact.values - effect.ablated.values).mean())
    assert not effect.held_out
    assert ("%" in repr(effect.intact)) == (answers is not None)
    for result in (ranking, effect, effect.ablated, curve, curve.effects[0], check):
        result.save(tmp_path / "result")
        loaded = tlloc.load(tmp_path / "result")
        assert loaded.to_frame().equals(result.to_frame())
        assert loaded.stimuli.answers == result.stimuli.answers
        assert "inf" not in repr(loaded)
        assert "<b>mine" not in loaded._repr_html_() + loaded.plot().to_json()


def test_metrics_of_the_next_token(model):
    pairs = tlloc.Pairs(STRINGS[:2], STRINGS[2:])
    for metric in ("kl", lambda log_probabilities, items: log_probabilities[:, 5]):
        expected = tlloc.ablate(model, pairs, "L1.H0", metric=metric, controls=0).ablated
        effect = tlloc.ablate(model, STRINGS, "L1.H0", metric=metric, controls=0)
        assert_allclose(effect.ablated.values, [*expected.good, *expected.bad], atol=1e-5)
        assert "accuracy" not in effect.to_frame()


def test_texts_equal_pairs_for_a_masked_model(load):
    model = load("bert")
    expected = tlloc.score(model, tlloc.Pairs(STRINGS[:2], STRINGS[2:]))
    assert_allclose(tlloc.score(model, STRINGS).values, [*expected.good, *expected.bad], **CLOSE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tlloc.score(model, ["It is", " "]), r"pairs\[1\] is an empty sentence, ' '"),
        (lambda model: tlloc.score(model, []), "pairs is empty"),
        (lambda model: tlloc.score(model, [[5, 6], [7, 99999]]), r"texts\[1\] has the token id 99999"),
        (lambda model: tlloc.score(model, [5, -1]), "pairs has the token id -1"),
        (lambda model: tlloc.ablate(model, "It is", "L0.H0", positions=30), "positions=30 is past the end of 'It is'"),
        (lambda model: tlloc.score(model, Texts("It is", score_positions=30)), "score_positions=30 is past"),
        (lambda model: tlloc.score(model, Texts("It is", score_positions=slice(30, None))), "selects no token"),
        (lambda model: tlloc.score(model, "It is").accuracy, "no accuracy"),
        (lambda model: tlloc.score(model, Texts("It", "is"), metric="probability_difference"), "a wrong answer"),
        (lambda model: tlloc.localize(model, Texts(STRINGS)), "argument pairs is Texts.*tlloc.Pairs"),
        (lambda model: tlloc.CachedRun(model, STRINGS).patch(), "patch needs minimal pairs"),
        (lambda model: tlloc.attribute(model, Texts("It", "is"), "edge"), "needs minimal pairs"),
        (lambda model: tlloc.attribute(model, Texts("It", "is"), method="patching"), "needs minimal pairs"),
        (lambda model: tlloc.ablate(model, "It is", "L0.H0", positions="difference"), "needs minimal pairs"),
        (lambda model: tlloc.score(model, tlloc.Pairs(["It"], ["It"], [("is", "are")])), "tlloc.Texts"),
        (
            lambda model: tlloc.ablate(
                model, "It is", tlloc.attribute(model, "It is").top(n=1), fill="mean", positions=1
            ),
            "reference=",
        ),
    ],
)
def test_invalid_input_is_refused(load, call, message):
    with pytest.raises(InputError, match=message):
        call(load("gpt2"))


@pytest.mark.real
def test_induction_heads_of_gpt2():
    model = tlloc.load_model("gpt2")
    ids = np.tile(np.random.default_rng(0).integers(1000, 10000, (8, 25)), 2)
    effect = tlloc.ablate(
        model, Texts(ids, score_positions=slice(26, None)), "L5.H1 L5.H5 L6.H9 L7.H2 L7.H10", controls=1
    )
    assert effect.intact.loss < 1.5
    assert effect.ablated.loss > 4
    assert effect.controls[0].loss < 2
    assert f"{effect.intact.loss:.3f} intact, {effect.ablated.loss:.3f} ablated" in repr(effect)
