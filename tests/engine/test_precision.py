"""Accumulation precision for bfloat16 models."""

import torch
from numpy.testing import assert_allclose

import tlloc


def test_bfloat16_sums_accumulate_in_higher_precision(get_model_directory, pairs):
    """Summed in bfloat16, a mean over thousands of tokens or a long sentence's score would keep 8 bits."""
    model = tlloc.load_model(get_model_directory("gpt2"), dtype="bfloat16")
    mean = tlloc.capture(model, pairs, pooling="mean")
    for values in (mean.good, tlloc.score(model, pairs).good, tlloc.attribute(model, pairs).values[:-1]):
        rounded = torch.tensor(values).bfloat16().double().numpy()
        assert (rounded != values).mean() > 0.7
    assert_allclose(tlloc.localize(model, pairs, pooling="mean").values, mean.contrast().values, atol=1e-6)
