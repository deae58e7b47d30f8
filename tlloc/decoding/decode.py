"""Reads a run without editing it: raw activations, the logit lens and direct effects."""

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
lazy import xarray as xr

from tlloc.core.errors import NotApplicableError, check_count, format_excerpt
from tlloc.core.progress import make_progress_bar
from tlloc.decoding.decoded import DirectEffects, LogitLens, TopTokens
from tlloc.engine import (
    UNTOUCHED,
    Edit,
    NextToken,
    ScoredSpans,
    Span,
    Trace,
    decompose_margins,
    make_basis,
    read_top_tokens,
    stream_scores,
)
from tlloc.localization.capture import capture_spans
from tlloc.models.memory import check_fits_in_memory
from tlloc.scoring.metrics import DIFFERENCE
from tlloc.scoring.model_context import ModelContext, ModelHandle
from tlloc.scoring.pairs import tokenize_stimuli
from tlloc.scoring.plan import get_first_scored_position, make_scored_spans
from tlloc.scoring.pooling import get_pooling_spans
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Pairs, Stimuli
from tlloc.stimuli.positions import PositionsLike, normalize_positions
from tlloc.units.direction import Direction
from tlloc.units.grid import Grid
from tlloc.units.sites import normalize_sites


def read_activations(
    context: ModelContext, pairs: Stimuli, site: Any, requested_positions: PositionsLike, layer: int | None = None
) -> xr.DataArray:
    """See `CachedRun.activations`."""
    if isinstance(site, Direction):
        site.check_model(context.info)
        site.check_width(context.info, context.adapter.get_feature_count(site.space, site.layer))
        site_activations = read_activations(context, pairs, site.space, requested_positions, site.layer).isel(layer=0)
        n_inner = 2 if site.space == "head" else 1
        projections = site_activations.values.reshape(*site_activations.shape[:-n_inner], -1) @ site.vectors.T
        components = xr.DataArray(
            projections, site_activations.coords, (*site_activations.dims[:-n_inner], "component"), str(site)
        )
        return components.squeeze("component") if len(site.vectors) == 1 else components

    texts = tokenize_stimuli(context, pairs)
    grid = context.make_grid(site)
    positions = normalize_positions(requested_positions)
    grid = grid if layer is None else replace(grid, only_layer=layer)
    if isinstance(positions, str | tuple):
        labels: list[Any] = [positions] if isinstance(positions, str) else list(positions)
        spans = [span for label in labels for span in get_pooling_spans(texts, label, "positions")]
    else:
        mask = texts.get_position_mask(positions or slice(None))
        labels = np.unique(texts.positions[mask]).tolist()
        selected_tokens = set(zip(texts.text_indices[mask], texts.positions[mask], strict=True))
        spans = [
            Span(tokens, position, position + ((text, position) in selected_tokens))
            for position in labels
            for text, tokens in enumerate(texts.tokens)
        ]
    if not len(nonempty_indices := np.flatnonzero([span.start < span.stop for span in spans])):
        raise texts.make_empty_region_error([requested_positions])
    units, vectors = capture_spans(
        context, [spans[i] for i in nonempty_indices], grid, "Ask for fewer positions, or cache fewer pairs."
    )
    captured = (units if vectors is None else vectors).cpu().numpy()
    values = np.full((len(spans), *captured.shape[1:]), np.nan, captured.dtype)
    values[nonempty_indices] = captured
    values[:, ~grid.is_unit] = np.nan
    for row, size in enumerate(context.info.layer_sizes if vectors is not None and layer is None else ()):
        values[:, row, :, size.d_head :] = np.nan

    is_paired = texts.side_count == 2
    item_sizes = {"side": 2, "pair": len(pairs)} if is_paired else {"text": len(pairs)}
    axes = ("position", *item_sizes, "layer", *(["unit"] if vectors is None else ["head", "d_head"]))
    coordinates = {"position": np.array(labels, dtype=object), "layer": list(grid.layers)}
    coordinates |= {"side": ["good", "bad"]} if is_paired else {}
    values = values.reshape(len(labels), *item_sizes.values(), *captured.shape[1:])
    array = xr.DataArray(values, coordinates, axes, grid.sites[0])
    return array[0] if isinstance(requested_positions, str | Integral) else array.transpose(*item_sizes, ...)


def compute_logit_lens(task: ScoringTask, top_k: int) -> LogitLens:
    """Compute the logit lens with edits that replace the last block's output by each earlier block's."""
    check_count("top_k", top_k, 1)
    context = task.context
    scored = task.scored
    last_layer = task.context.info.n_layers - 1
    locations = [("resid", layer) for layer in range(last_layer)]
    rows, tables = task.get_features(np.arange(len(scored.inputs)), locations) if locations else (scored.tokens, {})
    is_predicting = (scored.start[scored.span_indices] <= scored.positions) & (
        scored.positions < scored.stop[scored.span_indices]
    )
    basis = make_basis(context.adapter, "resid", last_layer)
    rows = np.where(is_predicting, rows, UNTOUCHED)
    edits = [Edit([basis], tables={basis.location: tables[location]}, rows=rows) for location in locations]
    with make_progress_bar("Decoding", len(scored.inputs) * (1 + len(edits))) as progress:
        values = task.compute_values(edits, progress)
    is_paired = isinstance(task.stimuli, Pairs)
    scores = np.moveaxis(np.roll(values, -1, axis=0), 0, -1)
    # Pairs' scores may need two logits alone, so their top tokens, which need all, are decoded on first use.
    decode = partial(_decode_top_tokens, context.make_handle(), is_paired and not task.texts.as_prompts, top_k)
    return LogitLens(
        context.make_provenance(task.stimuli),
        scores if is_paired else scores[0],
        task.metric.name,
        {} if is_paired else {"all": decode(task.stimuli)},
        decode_top_tokens=decode,
    )


def _decode_top_tokens(handle: ModelHandle, at_difference: bool, top_k: int, stimuli: Stimuli) -> TopTokens:
    """Decode the prediction after each text or, if `at_difference`, of the first token in which partners differ."""
    with handle.open("Decoding the top tokens") as context:
        tokenizer = context.tokenizer
        texts = tokenize_stimuli(context, stimuli, as_prompts=not at_difference)
        sequences = texts.tokens
        starts = texts.lengths
        if at_difference:
            starts = np.tile(
                list(map(get_first_scored_position, sequences, sequences[len(stimuli) :], strict=False)), 2
            )
        if context.info.masked:
            if not at_difference:  # an arbitrary token holds the position that is masked
                sequences = [(*prompt, prompt[-1], *tokenizer.after_answer) for prompt in sequences]
                tokenizer.check_sequences(texts.strings, sequences)
            spans = list(map(Span, sequences, starts.tolist(), (starts + 1).tolist(), strict=True))
            sequences = ScoredSpans(context.runner, make_scored_spans(context, spans)[0]).inputs
        positions = starts if context.info.masked else starts - 1
        with make_progress_bar("Decoding top tokens", len(sequences)) as progress:
            ids, probabilities = read_top_tokens(context.runner, sequences, positions, texts.lengths, top_k, progress)
        vocabulary = np.unique(ids)
        # Decoded after a token, since some tokenizers drop the leading space of a sequence.
        (word,) = tokenizer.encode_answers(["a"])
        pieces = [tokenizer.decode_next_token(word, token) or "" for token in vocabulary.tolist()]
    return TopTokens(ids, probabilities, tuple(pieces), at_difference)


def compute_task_direct_effects(task: ScoringTask, trace: Trace, site: str) -> DirectEffects:
    context = task.context
    grid = Grid(context.info, normalize_sites([site]))
    if task.metric.name != DIFFERENCE:
        name = "a metric function" if task.metric.function else f"metric={task.metric.name!r}"
        raise NotApplicableError(
            f"Direct effects split a difference of two logits, so they cannot use {name}. For the difference between "
            f"the pairs' answers, pass metric={DIFFERENCE!r} to direct_effects. For this metric, use patch."
        )
    if context.info.masked:
        raise NotApplicableError(f"In {context.info} no unit writes straight to the logits. Use patch, or logit_lens.")
    sequences = task.plan.sequences
    is_single = _has_one_token_answers(task)
    if not (is_single or task.plan.relative):
        raise NotApplicableError(
            "A direct effect is on the difference of two logits, so it needs prompts whose two answers differ in "
            "their last token alone, such as (' are', ' is'), or Texts with an answer of one token each, as in "
            "tlloc.Texts(['The keys'], answers=[' are']). For other stimuli, use patch or attribute."
        )
    answer_count = 1 if is_single else 2
    answers = np.array([sequence.tokens[sequence.start] for sequence in sequences]).reshape(-1, answer_count)
    check_fits_in_memory(4 * len(answers) * grid.cell_count, torch.device("cpu"), "These effects", "Cache fewer texts.")
    with make_progress_bar("Decomposing", 2 * len(answers)) as progress:
        if is_single:
            metric = NextToken(partial(_compute_centered_logits, context, answers))
            margins = stream_scores(context.runner, ScoredSpans(context.runner, sequences, False, metric), [], progress)
        else:
            margins = task.compute_values([], progress)
        parts = decompose_margins(context.runner, trace, answers, margins.ravel(), grid, progress)
    item_shape = (2, -1) if isinstance(task.stimuli, Pairs) else (-1,)
    return DirectEffects(
        context.make_provenance(task.stimuli),
        np.where(grid.is_unit, parts.effects, np.nan).reshape(*item_shape, *grid.shape),
        site,
        {name: values.reshape(item_shape) for name, values in parts.other_parts.items()},
    )


def _has_one_token_answers(task: ScoringTask) -> bool:
    """Whether each text has a single answer. It is an error if one of those has several tokens."""
    if (lengths := task.plan.answer_lengths) is not None and lengths.max() > 1:
        raise NotApplicableError(
            f"The answer to {format_excerpt(task.texts.strings[lengths.argmax()])} has {lengths.max()} tokens in "
            f"{task.context.info}, and a direct effect is on one logit. Give its first token as the answer "
            "(tlloc.tokenize shows it), or use attribute."
        )
    return lengths is not None


def _compute_centered_logits(
    context: ModelContext,
    answers: Int[np.ndarray, "text 1"],
    log_probabilities: Float[torch.Tensor, "span vocab"],
    spans: Int[np.ndarray, "span"],
) -> Float[torch.Tensor, "span"]:
    """Return each answer's logit minus the mean logit. The softmax's normalizer cancels."""
    return log_probabilities.gather(1, context.adapter.to_tensor(answers[spans]))[:, 0] - log_probabilities.mean(dim=1)
