"""Continues prompts, to show an edit's effect on generated text."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from tlloc.core.errors import InputError, check_count
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.core.sequences import Tokens
from tlloc.engine import GenerationRequest, NextToken, PersistentEdit, ScoredSpans, Span, generate_tokens, stream_scores
from tlloc.models.identity import Model
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.pairs import StimuliLike, as_stimuli
from tlloc.stimuli.text_types import is_single_text
from tlloc.stimuli.texts import Texts


@locks_model
def generate(
    model: Model,
    prompt: Any,
    n_tokens: int = 12,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> Any:
    """Continue a prompt, or a list of prompts in one batch. It works within `ablating` or `steering`.

    One prompt gives its new text, and a list gives a list. A text ends early at an end-of-text token.

    Args:
        prompt: A string, a chat or token ids; a list of those; or `Texts`.
        n_tokens: The maximum number of new tokens.
        temperature: 0 takes the likeliest token at each step. Above 0, tokens are sampled.
        top_p: Sample only from the likeliest tokens that together have this probability.
        seed: The seed for sampling. With it, a text depends on its index in the list, but not on the other prompts.
    """
    context = ModelContext(model, protocol)
    prompts = encode_prompts(context, prompt)
    (continuations,) = generate_continuations(context, prompts, [None], n_tokens, temperature, top_p, seed)
    texts = list(map(context.tokenizer.decode_continuation, prompts, continuations, strict=True))
    return texts[0] if is_single_text(prompt.tolist() if hasattr(prompt, "tolist") else prompt) else texts


def encode_prompts(context: ModelContext, prompts: StimuliLike) -> list[Tokens]:
    if not isinstance(texts := as_stimuli(prompts, "prompt"), Texts):
        raise InputError("prompt must be one text, a list of texts or Texts, not Pairs. Pass pairs.good.")
    return TokenizedTexts(context, texts, as_prompts=True).tokens


def generate_continuations(
    context: ModelContext,
    prompts: Sequence[Tokens],
    edits: Sequence[PersistentEdit | None],
    token_count: int,
    temperature: float,
    top_p: float,
    seed: int,
) -> list[list[Tokens]]:
    """Return each prompt's new tokens under each of `edits`. A prompt uses the same random draws under all."""
    check_count("n_tokens", token_count, 1)
    check_count("seed", seed, 0)
    if not isinstance(temperature, Real) or not 0 <= temperature < np.inf:
        raise InputError(f"temperature must be a number, 0 or more, not {temperature!r}.")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if context.info.masked:
        raise InputError(f"{context.info} is a masked language model, which does not generate text.")

    # A text stops at the end of the context. Texts with the same limit are generated together.
    limits = np.clip([context.adapter.context_length - len(prompt) for prompt in prompts], 1, token_count)
    continuations: list[list[Tokens]] = [[() for _ in prompts] for _ in edits]
    with tqdm(
        total=len(edits) * int(limits.sum()), desc="Generating", unit=" tokens", delay=2, leave=False
    ) as progress:
        for limit in np.unique(limits).tolist():
            cells = [(row, column) for row in range(len(edits)) for column in np.flatnonzero(limits == limit).tolist()]
            requests = [
                GenerationRequest(
                    prompts[column], edits[row], _draw_uniforms(seed, column, limit) if temperature else None
                )
                for row, column in cells
            ]
            outputs = generate_tokens(
                context.runner,
                requests,
                limit,
                context.tokenizer.stop_tokens,
                progress,
                temperature=temperature,
                top_p=top_p,
            )
            for (row, column), tokens in zip(cells, outputs, strict=True):
                continuations[row][column] = tokens
    return continuations


def _draw_uniforms(seed: int, prompt_index: int, count: int) -> Float[np.ndarray, "token"]:
    return 1 - np.random.default_rng([seed, prompt_index]).random(count)  # 0 would select an impossible token


@locks_model
def next_tokens(
    model: Model, prompt: str, n: int = 5, *, protocol: Protocol | str = DEFAULT
) -> list[tuple[str, float]]:
    """Return the `n` likeliest next tokens with their probabilities. It works within `ablating` or `steering`."""
    check_count("n", n, 1)
    context = ModelContext(model, protocol)
    outputs = []

    def keep_top_tokens(log_probabilities: Tensor, spans: object) -> Tensor:
        outputs.append(log_probabilities[0].topk(min(n, log_probabilities.shape[1])))
        return log_probabilities[:, 0]

    (tokens,) = encode_prompts(context, prompt if is_single_text(prompt) else [prompt])
    span = Span((*tokens, tokens[-1], *context.tokenizer.after_answer), len(tokens), len(tokens) + 1)
    scored = ScoredSpans(
        context.runner, [span], next_token=NextToken(keep_top_tokens), prompt_lengths=np.array([len(tokens)])
    )
    stream_scores(context.runner, scored, [], tqdm(disable=True))
    values, indices = outputs[0]
    return list(zip(context.tokenizer.decode_tokens(tuple(indices.tolist())), values.exp().tolist(), strict=True))
