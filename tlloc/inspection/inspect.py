"""Computes one unit's page."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from tlloc.attribution.edges import compute_edge_attribution
from tlloc.core.errors import InputError, NotApplicableError
from tlloc.core.model_lock import locks_model
from tlloc.core.protocol import DEFAULT, Protocol
from tlloc.core.sequences import Tokens
from tlloc.engine import Basis, Span, compute_direct_logits, group_units_by_basis, read_attention_patterns
from tlloc.inspection.classes import find_preference, list_partitions
from tlloc.inspection.inspection import REGION_SAMPLE_SIZE, ByRegion, Example, Inspection, get_unit_position
from tlloc.inspection.phenomena import compute_phenomenon_effect_sizes, load_default_phenomena
from tlloc.inspection.regions import compute_head_scores, compute_region_profile, select_region
from tlloc.inspection.responses import Response, find_top_corpus_examples, read_responses
from tlloc.interventions.cached_task import CachedTask
from tlloc.interventions.intervene import resolve_units, run_intervention
from tlloc.interventions.intervention import Intervention
from tlloc.localization.contrast import check_contrast_sample_size
from tlloc.models.identity import Model
from tlloc.scoring.metrics import Metric
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import tokenize_stimuli
from tlloc.scoring.pooling import drop_empty_items, get_pooling_spans
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import Pairs, Stimuli, StimuliLike, as_stimuli
from tlloc.stimuli.positions import Pooling
from tlloc.stimuli.readers.corpus import iterate_texts
from tlloc.units.edge import INPUTS, Edge
from tlloc.units.sets import UnitsLike
from tlloc.units.unit import Unit

_EXAMPLE_COUNT = 8
_EXTREME_COUNT = 5
_TOKEN_COUNT = 10
_EDGE_SAMPLE_SIZE = 16


@locks_model
def inspect(
    model: Model,
    pairs: StimuliLike,
    unit: UnitsLike,
    *,
    benchmark: Mapping[str, Pairs] | None = None,
    pooling: Pooling | None = None,
    corpus: Any = None,
    protocol: Protocol | str = DEFAULT,
) -> Inspection:
    """Make a page about one unit, feature or direction: where it is active, what it writes and whether it matters.

    Args:
        pairs: `Pairs`, `Texts`, one text or a list of texts.
        unit: One unit. A unit at a position, such as "L5.N1308@9", is read and ablated at that position.
        benchmark: Other phenomena to show its response to, on 32 pairs of each. For pairs and a unit without a
            position, the default is the built-in sample; pass {} for none, which is faster.
        pooling: Where to read the unit. The default is the region in which ablating it has the largest effect or, if
            it has none, in which it is most active. Texts without regions are read at the last token if they have
            answers, and otherwise as the mean over their tokens.
        corpus: More texts to search for the unit's highest activations: strings, a table, a dataset or a path.
    """
    context = ModelContext(model, protocol)
    stimuli = as_stimuli(pairs)
    if has_sides := isinstance(stimuli, Pairs):
        check_contrast_sample_size(stimuli)
    corpus_texts = None if corpus is None else iterate_texts(corpus)
    units = resolve_units(context, unit)
    if len(units) != 1:
        raise InputError(f"inspect shows one unit, not {len(units):,}. Pass units[0], or a name such as 'L5.H1'.")
    if not isinstance(benchmark, Mapping | None):
        raise InputError("benchmark must map names to Pairs, as tlloc.load_benchmark('blimp') does.")
    member = units[0]
    is_head = member.site == "head"
    if (position := get_unit_position(member)) is not None:
        if pooling not in (None, position):
            raise InputError(f"pooling={pooling!r} conflicts with the position of the unit {member}. Omit one of them.")
        pooling = position
    if benchmark is None:
        benchmark = load_default_phenomena(context) if has_sides and position is None else {}
    benchmark_pooling = context.resolve_pooling(None if pooling in stimuli.regions and stimuli.layouts else pooling)

    ((_, basis),) = group_units_by_basis(context.adapter, units)
    texts = tokenize_stimuli(context, stimuli)
    responses = read_responses(context, basis, texts.tokens)
    sample_task, task = _make_tasks(context, stimuli)
    has_regions = stimuli.regions and context.tokenizer.has_offsets and position is None
    by_region = compute_region_profile(texts, units, responses, sample_task) if has_regions else None
    if pooling is None:
        pooling = _get_default_pooling(context, stimuli, member.site, by_region)

    # The ablation resolves a unit's position against the prompt, which has no closing special tokens.
    argument = "pooling" if position is None else f"The unit {member}: position"
    spans = get_pooling_spans(task.texts if task and position is not None else texts, pooling, argument)
    pooled = np.array([response.pool_span(span) for response, span in zip(responses, spans, strict=True)])
    texts.check_meaningful()
    provenance, sides = drop_empty_items(texts, spans, pooling)
    activations = pooled[np.concatenate(sides)]
    if task and position is not None and not task.texts.can_affect_scores(task.texts.get_position_mask((position,))):
        task = None

    def make_examples(indices: list[int]) -> tuple[Example, ...]:
        return tuple(
            responses[index].to_example(context, _label_text(stimuli, index), spans[index]) for index in indices
        )

    first_items = list(zip(*(side[: _EXAMPLE_COUNT // len(sides)].tolist() for side in sides), strict=False))
    order = _rank_texts(responses, np.array([r.peak for r in responses]) if position is None else pooled)
    promoted, suppressed = _rank_output_tokens(context, basis, _get_output_vector(responses, spans, sides))
    zero_ablation = Intervention.from_ablation("zero")
    effect = None if task is None else run_intervention(task, [units], zero_ablation, 0, None, 0, None)[0]
    return Inspection(
        provenance,
        member,
        pooling,
        activations,
        examples=make_examples([index for item in first_items for index in item]),
        most=make_examples(order[:_EXTREME_COUNT]),
        least=make_examples(order[::-1][:_EXTREME_COUNT]),
        phenomena=compute_phenomenon_effect_sizes(context, basis, member.site, benchmark, benchmark_pooling),
        promoted=promoted,
        suppressed=suppressed,
        attention=_read_patterns(context, member, [texts.tokens[i] for i in first_items[0]]) if is_head else (),
        effect=effect,
        by_region=by_region,
        preference=find_preference(list_partitions(provenance.stimuli, activations)),
        head_scores=compute_head_scores(context, member) if is_head else {},
        edges=_find_strongest_edges(context, stimuli, member) if has_sides and position is None else (),
        in_corpus=()
        if corpus_texts is None
        else find_top_corpus_examples(context, basis, corpus_texts, 2 * _EXTREME_COUNT),
    )


def _make_tasks(context: ModelContext, stimuli: Stimuli) -> tuple[ScoringTask | None, ScoringTask | None]:
    """Make a task on a sample of `stimuli`, and one on all of them. Unpaired sentences have no score, and no task."""
    if isinstance(stimuli, Pairs) and not stimuli.paired:
        return None, None
    sample = stimuli.sample(REGION_SAMPLE_SIZE)
    # Texts may be whole documents, whose activations are too large to cache.
    sample_task = CachedTask(context, sample, Metric()) if isinstance(sample, Pairs) else ScoringTask(context, sample)
    return sample_task, ScoringTask(context, stimuli) if len(sample) < len(stimuli) else sample_task


def _get_default_pooling(context: ModelContext, stimuli: Stimuli, site: str, by_region: ByRegion | None) -> Pooling:
    if by_region:
        return select_region(by_region, site)
    return context.resolve_pooling(None) if isinstance(stimuli, Pairs) or stimuli.answers else "mean"


def _label_text(stimuli: Stimuli, index: int) -> str:
    if isinstance(stimuli, Pairs):
        return "good" if index < len(stimuli.good) else "bad"
    return f"text {index}"


def _rank_texts(responses: list[Response], keys: Float[np.ndarray, "text"]) -> list[int]:
    """Return the indices of the distinct texts by descending key, without those whose key is NaN."""
    order = [index for index in np.argsort(-keys, kind="stable").tolist() if not np.isnan(keys[index])]
    return list({responses[index].tokens: index for index in order}.values())


def _get_output_vector(
    responses: list[Response], spans: list[Span], sides: list[Int[np.ndarray, "text"]]
) -> Float[np.ndarray, "value"]:
    """Return the activation whose direct effect on the logits is shown: 1 for a scalar unit.

    For a head or a subspace, it is the vector at the first text's read token. On pairs, it is the first good text's
    pooled vector minus the first bad text's or, if those are equal, minus the mean over all texts.
    """
    response, span = responses[sides[0][0]], spans[sides[0][0]]
    if response.vectors.shape[1] == 1:
        return np.ones(1)
    if len(sides) == 1:
        return np.asarray(response.vectors[response.find_read_position(span)])
    vectors = np.array([responses[i].vectors[spans[i].start : spans[i].stop].mean(0) for i in np.concatenate(sides)])
    good, bad = vectors[0], vectors[len(sides[0])]
    return np.asarray(good - (vectors.mean(0) if np.allclose(good, bad, atol=1e-5) else bad))


def _rank_output_tokens(
    context: ModelContext, basis: Basis, values: Float[np.ndarray, "value"]
) -> list[tuple[tuple[str, float], ...]]:
    """Return the tokens with the highest and the lowest direct logits, as z-scores over the vocabulary."""
    try:
        logits = compute_direct_logits(context.runner, basis, values)[: len(context.adapter.model.tokenizer)]
    except NotApplicableError:
        return [(), ()]
    if not logits.std():
        return [(), ()]
    scores = (logits - logits.mean()) / logits.std()
    order = np.argsort(-logits, kind="stable")
    return [
        tuple(zip(context.tokenizer.decode_tokens(tuple(ids.tolist())), scores[ids].tolist(), strict=True))
        for ids in (order[:_TOKEN_COUNT], order[::-1][:_TOKEN_COUNT])
    ]


def _read_patterns(
    context: ModelContext, head: Unit, sequences: list[Tokens]
) -> tuple[Float[np.ndarray, "query key"], ...]:
    """Read attention patterns. A multi-token character has its last token's row, and the sum of its columns."""
    patterns = []
    for pattern, tokens in zip(read_attention_patterns(context.runner, head, sequences), sequences, strict=True):
        starts = context.tokenizer.decode_whole_characters(tokens)[1]
        patterns.append(np.add.reduceat(pattern[np.array([*starts[1:], len(tokens)]) - 1], starts, axis=1))
    return tuple(patterns)


def _find_strongest_edges(context: ModelContext, pairs: Any, unit: Any) -> tuple[Edge, ...]:
    if pairs.answers is None or unit.site not in ("head", "neuron"):
        return ()
    try:
        ranking = compute_edge_attribution(context, pairs.sample(_EDGE_SAMPLE_SIZE), "patching", {})
    except NotApplicableError:
        return ()
    name = str(unit) if unit.site == "head" else f"L{unit.layer}.MLP"
    table = ranking.grid.describe_units(ranking.order)
    is_incoming = table["target"].isin([name, *(f"{name}.{part}" for part in INPUTS)])
    is_outgoing = table["source"] == name
    indices = [ranking.order[mask][:_EXTREME_COUNT] for mask in (is_incoming, is_outgoing)]
    return tuple(ranking.units_at(np.concatenate(indices)))
