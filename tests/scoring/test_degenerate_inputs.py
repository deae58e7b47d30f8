"""Texts at the context length, and non-finite activations."""

import pytest
import tiny

import tlloc
from tlloc import Pairs, capture, localize, score


def test_sentence_of_exactly_the_context_length(model, get_reference_model):
    text = "~" * (tiny.CONTEXT_LENGTH - 1)
    assert score(model, Pairs([text], ["A"])).good == pytest.approx(
        get_reference_model("gpt2").compute_scores([text]), rel=1e-5
    )


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("function", [localize, capture, score, tlloc.attribute, tlloc.CachedRun])
def test_non_finite_activations(fresh, pairs, function, value):
    fresh.blocks[1].mlp.W_out.data[0, 0] = value
    with pytest.raises(tlloc.InputError, match=r"non-finite activations.*Check its weights"):
        function(fresh, pairs)
