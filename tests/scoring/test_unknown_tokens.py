"""Texts that become identical because their words are outside the vocabulary."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tlloc
from tlloc import NotApplicableError, Pairs


@pytest.fixture(scope="module")
def small_vocabulary_model(get_model_directory):
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate("<s> [UNK] It We is are .".split())}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="[UNK]")
    return tlloc.load_model(get_model_directory("gpt2"), tokenizer=tokenizer)


@pytest.mark.parametrize("function", [tlloc.score, tlloc.localize, tlloc.capture, tlloc.attribute, tlloc.CachedRun])
def test_sides_that_become_the_same_tokens_are_refused(small_vocabulary_model, function):
    known = Pairs(["It is .", "We are ."] * 3, ["It are .", "We is ."] * 3)
    unknown = Pairs(["It sings .", "We run .", "It eats ."], ["It sing .", "We runs .", "It eat ."])
    for pairs in (unknown, Pairs(known.good + unknown.good, known.bad + unknown.bad)):
        with pytest.raises(NotApplicableError, match=r"3 of these .* the same tokens.*'It sings \.'"):
            function(small_vocabulary_model, pairs)
    with pytest.raises(NotApplicableError, match="unknown"):
        function(small_vocabulary_model, Pairs(["x y z It", "u v w We"], ["x y z We", "u v w It"]))
    function(small_vocabulary_model, Pairs([*known.good, "It sings .", "It"], [*known.bad, "It sing .", "It"]))


def test_answers_that_become_the_same_token_are_refused(small_vocabulary_model):
    with pytest.raises(tlloc.InputError, match="same tokens"):
        tlloc.score(small_vocabulary_model, Pairs(["It is"], ["We is"], [("old", "new")]))


def test_token_report_counts_unknown_tokens_and_shows_answers(small_vocabulary_model):
    report = tlloc.tokenize(small_vocabulary_model, Pairs(["It", "x y"], ["We", "x"], [("is", "are .")] * 2))
    assert report.unknown.tolist() == [0, 3]
    assert report.to_frame().loc[0, ["right_tokens", "wrong_tokens"]].tolist() == ["is", "are|."]
    assert "3 of" in repr(report)
    assert "are·." in repr(report)
