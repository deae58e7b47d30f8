"""A steering sweep equals plain Hugging Face with a hook, one prompt and one uncached pass at a time."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from samples import FAMILY_ARGUMENTS

import tlloc

PROMPTS = ["The pilot", "The pilots near the", "The teachers near the old gate that the farmer"]
VECTOR = np.random.default_rng(0).standard_normal(32).astype(np.float32)
DIRECTION = tlloc.Direction.from_vector(VECTOR, layer=1)
STRENGTHS = [0, 0.3, -1]


@torch.no_grad()
def generate_reference(reference_model, prompt, strength, from_last_token):
    """Return the steered text and its unsteered loss."""
    tokens = reference_model.encode_text(prompt)
    prompt_length = len(tokens)

    def steer(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden[:, prompt_length - 1 if from_last_token else 1 :] += strength * torch.tensor(VECTOR)

    with reference_model.blocks[1].register_forward_hook(steer):
        for _ in range(5):
            token = reference_model.model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item()
            if token == reference_model.tokenizer.eos_token_id:
                break
            tokens.append(token)
    logits = reference_model.model(torch.tensor([tokens]), use_cache=False).logits[0, prompt_length - 1 : -1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[prompt_length:], dtype=torch.long))
    return reference_model.tokenizer.decode(tokens[prompt_length:]), loss.item()


def assert_sweep_equals_reference(sweep, reference_model, from_last_token=False):
    texts, losses = zip(
        *(
            generate_reference(reference_model, prompt, strength, from_last_token)
            for strength in STRENGTHS
            for prompt in PROMPTS
        ),
        strict=True,
    )
    assert tuple(sweep.to_frame()["text"]) == texts
    np.testing.assert_allclose(sweep.losses.ravel(), losses, atol=1e-3)
    assert sweep.texts[0] != sweep.texts[-1]


@pytest.mark.parametrize(("family", "is_hooked"), FAMILY_ARGUMENTS)
def test_texts_and_losses_equal_plain_hooks(load, get_reference_model, family, is_hooked):
    sweep = tlloc.sweep_steering(load(family, is_hooked), PROMPTS, DIRECTION, STRENGTHS, n_tokens=5)
    assert_sweep_equals_reference(sweep, get_reference_model(family))


def test_positions_limit_the_edit(model, get_reference_model):
    sweep = tlloc.sweep_steering(model, PROMPTS, DIRECTION, STRENGTHS, n_tokens=5, positions=-1)
    assert_sweep_equals_reference(sweep, get_reference_model("gpt2"), from_last_token=True)


def test_sampling_equals_generate_within_steering(model):
    sweep = tlloc.sweep_steering(model, PROMPTS, DIRECTION, [0, 2], temperature=1, seed=3)
    assert list(sweep.texts[0]) == tlloc.generate(model, PROMPTS, temperature=1, seed=3)
    with tlloc.steering(model, DIRECTION, add=2 * DIRECTION.magnitude):
        assert list(sweep.texts[1]) == tlloc.generate(model, PROMPTS, temperature=1, seed=3)


def test_empty_text_has_no_loss(model, get_reference_model):
    reference_model = get_reference_model("gpt2")
    embedding = reference_model.model.get_output_embeddings().weight[reference_model.tokenizer.eos_token_id]
    direction = tlloc.Direction.from_vector(embedding, layer=len(reference_model.blocks) - 1)
    sweep = tlloc.sweep_steering(model, "The pilot", direction, [0, 1e4])
    assert sweep.texts[1] == ("",)
    assert np.isnan(sweep.losses[:, 0]).tolist() == [False, True]
    assert "1 of the 2 texts are empty" in repr(sweep)


def test_saved_sweep_has_the_same_table_and_display(model, tmp_path):
    prompts = tlloc.Texts(PROMPTS, metadata={"text": ["a", "b", "c"]})
    sweep = tlloc.sweep_steering(model, prompts, DIRECTION, np.arange(2), measure=len, positions=slice(1, None))
    sweep.save(tmp_path / "sweep")
    loaded = tlloc.load(tmp_path / "sweep")
    frame = loaded.to_frame()
    pd.testing.assert_frame_equal(frame, sweep.to_frame())
    assert frame["measure"].tolist() == frame["text"].map(len).tolist()
    assert frame[["strength", "prompt", "text_metadata"]].iloc[4].tolist() == [1, PROMPTS[1], "b"]
    assert loaded._repr_html_() == sweep._repr_html_()
    np.testing.assert_allclose(loaded.plot().data[1].y, sweep.losses.mean(axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": []}, "strengths"),
        ({"strengths": [1, np.inf]}, "strengths .*inf"),
        ({"direction": VECTOR}, "from_vector"),
        ({"direction": replace(DIRECTION, magnitude=None)}, "does not record the distance"),
        ({"measure": str.upper}, "measure must return a number"),
        ({"positions": "subject"}, "'subject'"),
        ({"positions": 99}, "positions=99"),
        ({"n_tokens": 0}, "n_tokens"),
    ],
)
def test_invalid_arguments_are_refused(model, options, message):
    with pytest.raises(tlloc.InputError, match=message):
        tlloc.sweep_steering(model, PROMPTS, **{"direction": DIRECTION} | options)
