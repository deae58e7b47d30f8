"""Batched generation equals plain Hugging Face, one prompt and one uncached pass at a time."""

import numpy as np
import pytest
import tiny
import torch
from samples import FAMILY_ARGUMENTS
from scipy.stats import chisquare

import tlloc

PROMPTS = ["The pilot", "The pilot", "The pilots near the", "It", "The teachers near the old gate that the farmer"]


@torch.no_grad()
def generate_reference(reference_model, prompt, token_count, is_edited=lambda position, prompt_length: False):
    tokens = reference_model.encode_text(prompt)
    prompt_length = len(tokens)

    def steer(module, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden[:, [is_edited(position, prompt_length) for position in range(hidden.shape[1])], 3] += 5

    with reference_model.blocks[1].register_forward_hook(steer):
        for _ in range(token_count):
            token = reference_model.model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item()
            if token == reference_model.tokenizer.eos_token_id:
                break
            tokens.append(token)
    return reference_model.tokenizer.decode(tokens[prompt_length:])


@pytest.mark.parametrize(("family", "is_hooked"), FAMILY_ARGUMENTS)
def test_greedy_generation(load, get_reference_model, family, is_hooked):
    model = load(family, is_hooked)
    reference_model = get_reference_model(family)
    for prompts in (PROMPTS, PROMPTS[:2]):  # the short ones stay within a sliding window
        intact = tlloc.generate(model, prompts, 6)
        assert intact == [generate_reference(reference_model, prompt, 6) for prompt in prompts]
    with tlloc.steering(model, "L1.R3", add=5.0, positions=-1):
        steered = tlloc.generate(model, PROMPTS, 6)
    assert steered == [
        generate_reference(reference_model, p, 6, lambda position, length: position >= length - 1) for p in PROMPTS
    ]


@pytest.mark.parametrize(
    ("positions", "is_edited"),
    [
        (None, lambda position, length: position > 0),
        (-2, lambda position, length: position == length - 2),
        (slice(1, 6), lambda position, length: 1 <= position < 6),
        (slice(1, -1), lambda position, length: 1 <= position < length - 1),
    ],
    ids=["default", "-2", "1:6", "1:-1"],
)
def test_positions_of_generated_tokens(model, get_reference_model, positions, is_edited):
    with tlloc.steering(model, "L1.R3", add=5.0, positions=positions):
        steered = tlloc.generate(model, PROMPTS, 6)
    assert steered == [generate_reference(get_reference_model("gpt2"), prompt, 6, is_edited) for prompt in PROMPTS]
    assert steered != tlloc.generate(model, PROMPTS, 6)


def test_generation_under_a_user_hook(fresh, get_reference_model):
    offset = 5.0 * (torch.arange(32) == 3)
    with fresh.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: x + offset.to(x))]):
        steered = tlloc.generate(fresh, PROMPTS, 6)
    assert steered == [
        generate_reference(get_reference_model("gpt2"), prompt, 6, lambda *_: True) for prompt in PROMPTS
    ]


def test_sampling_is_seeded_and_independent_of_the_batch(model):
    state = torch.get_rng_state()
    texts = tlloc.generate(model, PROMPTS, 8, temperature=1, seed=3)
    assert texts[0] != texts[1]
    assert texts[:3] == tlloc.generate(model, PROMPTS[:3], 8, temperature=1, seed=3)
    assert texts != tlloc.generate(model, PROMPTS, 8, temperature=1, seed=4)
    assert tlloc.generate(model, PROMPTS, 8, temperature=1, top_p=1e-6) == tlloc.generate(model, PROMPTS, 8)
    assert torch.equal(state, torch.get_rng_state())


def test_samples_follow_the_tempered_distribution(model):
    tokens, probabilities = zip(*tlloc.next_tokens(model, "The pilot", tiny.VOCABULARY_SIZE), strict=True)
    tempered = np.array(probabilities) ** 4
    tempered /= tempered.sum()
    samples = tlloc.generate(model, ["The pilot"] * 1000, 1, temperature=0.25)
    indices = [index for index in range(8) if tokens.count(tokens[index]) == 1]
    counts = [samples.count(tokens[index]) for index in indices]
    expected = 1000 * tempered[indices]
    assert chisquare([*counts, 1000 - sum(counts)], [*expected, 1000 - expected.sum()]).pvalue > 0.01


def test_generation_stops_at_the_end_of_the_context(model):
    long_prompt = "#" * (tiny.CONTEXT_LENGTH - 3)
    texts = tlloc.generate(model, [long_prompt, "It"], 8)
    assert texts == [tlloc.generate(model, long_prompt, 2), tlloc.generate(model, "It", 8)]


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_p": 0}, {"n_tokens": 0}, {"seed": -1}], ids=str)
def test_invalid_options_are_refused(model, options):
    with pytest.raises(tlloc.InputError, match=next(iter(options))):
        tlloc.generate(model, "It", **options)
