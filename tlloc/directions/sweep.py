"""Generates text while a direction is added at each of several strengths."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real

import numpy as np
from jaxtyping import Float

from tlloc.core.errors import InputError, format_excerpt
from tlloc.core.model_lock import locks_model
from tlloc.core.progress import make_progress_bar
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.core.sequences import Tokens
from tlloc.directions.steering_sweep import SteeringSweep
from tlloc.engine import ScoredSpans, Span, stream_scores
from tlloc.interventions.ablate import make_persistent_edits
from tlloc.interventions.intervention import Intervention
from tlloc.models.identity import Model
from tlloc.scoring.generate import encode_prompts, generate_continuations
from tlloc.scoring.model_context import ModelContext
from tlloc.stimuli.pairs import StimuliLike, as_stimuli
from tlloc.stimuli.positions import PositionsLike, get_position_names, normalize_positions
from tlloc.units.direction import Direction


@locks_model
def sweep_steering(
    model: Model,
    prompts: StimuliLike,
    direction: Direction,
    strengths: Iterable[float] = (0, 1, 2),
    *,
    n_tokens: int = 12,
    measure: Callable[[str], float] | None = None,
    positions: PositionsLike = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
) -> SteeringSweep:
    """Continue each prompt with `direction` added at each strength, all in one batch.

    Each text is then scored by the unsteered model. The other arguments are those of `generate`; a prompt is sampled
    with the same random numbers at every strength.

    Args:
        strengths: Multiples of `direction.magnitude`. For a fitted direction, 1 is the distance between its classes'
            means; for `Direction.from_vector`, 1 adds the given vector. 0 is the unsteered model.
        measure: A function from a generated text to a number, such as the share of its words that are French.
        positions: As for `steering`. By default every token but BOS, of the prompt and of the new text.
    """
    magnitude = _get_magnitude(direction)
    strengths = _parse_strengths(strengths)
    if not (measure is None or callable(measure)):
        raise InputError(f"measure must be a function from a text to a number, not {measure!r}.")
    if names := get_position_names(token_positions := normalize_positions(positions)):
        raise InputError(f"positions must be token positions or a slice, not the name {names[0]!r}.")
    context = ModelContext(model, protocol)
    direction.check_model(context.info)
    stimuli = as_stimuli(prompts, "prompts")
    prompt_tokens = encode_prompts(context, stimuli)
    edits = [
        make_persistent_edits(context, direction, Intervention.from_steering(1, strength * magnitude, positions), None)[
            0
        ]
        if strength
        else None
        for strength in strengths
    ]
    if (edit := next(filter(None, edits), None)) and isinstance(n_tokens, int):
        edit.check_positions(min(map(len, prompt_tokens)), max(n_tokens - 1, 0))
    continuations = generate_continuations(context, prompt_tokens, edits, n_tokens, temperature, top_p, seed)
    texts = tuple(
        tuple(map(context.tokenizer.decode_continuation, prompt_tokens, row, strict=True)) for row in continuations
    )
    return SteeringSweep(
        context.make_provenance(stimuli),
        direction,
        strengths,
        texts,
        losses=_compute_losses(context, prompt_tokens, continuations),
        token_counts=np.array([list(map(len, row)) for row in continuations]),
        measures=measure and np.array([[_measure_text(measure, text) for text in row] for row in texts]),
        positions=token_positions,
        n_tokens=int(n_tokens),
        temperature=float(temperature),
        top_p=float(top_p),
        seed=int(seed),
    )


def _get_magnitude(direction: Direction) -> float:
    if not isinstance(direction, Direction):
        raise InputError(
            f"direction must be one Direction, not {type(direction).__name__}. Select one, as in directions[layer], "
            "or use tlloc.Direction.from_vector(vector, layer)."
        )
    if len(direction.vectors) > 1:
        raise InputError(f"direction is a subspace of rank {len(direction.vectors)}. Fit it with rank=1.")
    if direction.magnitude is None:
        raise InputError(
            f"direction ({direction}) does not record the distance between its classes' means, which is strength 1: "
            "files of format version 1 to 3 lack it. Run find_directions again, or choose a norm with "
            f"tlloc.Direction.from_vector(norm * direction.vector, {direction.layer}, {direction.space!r})."
        )
    return direction.magnitude


def _parse_strengths(strengths: Iterable[float]) -> tuple[float, ...]:
    given = strengths.tolist() if hasattr(strengths, "tolist") else strengths
    values = list(given) if isinstance(given, Iterable) else [given]
    if not values or not all(isinstance(value, Real) and np.isfinite(float(value)) for value in values):
        raise InputError(f"strengths must be a list of finite numbers, not {strengths!r}.")
    return tuple(map(float, values))


def _compute_losses(
    context: ModelContext, prompts: Sequence[Tokens], continuations: Sequence[Sequence[Tokens]]
) -> Float[np.ndarray, "strength prompt"]:
    """Return each continuation's loss per token given its prompt, or NaN if it is empty."""
    spans = [
        Span(prompt + continuation, len(prompt), len(prompt) + len(continuation))
        for row in continuations
        for prompt, continuation in zip(prompts, row, strict=True)
    ]
    losses = np.full(len(spans), np.nan)
    if indices := [index for index, span in enumerate(spans) if span.start < span.stop]:
        prompt_lengths = np.array([spans[index].start for index in indices])
        scored = ScoredSpans(context.runner, [spans[index] for index in indices], prompt_lengths=prompt_lengths)
        with make_progress_bar("Scoring", len(indices)) as progress:
            (log_probabilities,) = stream_scores(context.runner, scored, [], progress)
        losses[indices] = -scored.sum_per_span(log_probabilities) / scored.counts
    return losses.reshape(len(continuations), -1)


def _measure_text(measure: Callable[[str], float], text: str) -> float:
    value = measure(text)
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, Real):
        raise InputError(f"measure must return a number, and returned {value!r} for {format_excerpt(text)}.")
    return float(number)
