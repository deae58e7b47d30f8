"""The task of scoring a model on texts or pairs, intact or under edits."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from tlloc.core.progress import make_progress_bar
from tlloc.core.sequences import concatenate_ranges
from tlloc.engine import Edit, Features, ScoredSpans, Span, read_token_features, stream_scores
from tlloc.models.memory import check_fits_in_memory
from tlloc.models.model_adapter import HookLocation
from tlloc.scoring.metrics import Metric, MetricLike
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import TokenizedPairs, check_text_ties, require_pairs, tokenize_stimuli
from tlloc.scoring.plan import ScoringPlan, make_scored_spans
from tlloc.scoring.scores import TokenScores
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.answers import get_answer_members
from tlloc.stimuli.pairs import Pairs, StimuliLike, as_stimuli
from tlloc.stimuli.positions import Positions

# A pass's layout takes a few hundred bytes per token, so a large task is processed one part at a time.
PART_TOKENS = 2**18

Outputs = Float[np.ndarray, "clean_then_edits output"]


class ScoringTask:
    """Stimuli to be scored. The plan and the spans are made on first use, so a large task should use its `iter_parts`.

    Args:
        differences_only: Leave unscored the prefix that partners share. Their difference is then still correct, as
            long as any edit is the same on both, but their own scores are not.
    """

    def __init__(
        self,
        context: ModelContext,
        stimuli: StimuliLike,
        metric: MetricLike | Metric = None,
        texts: TokenizedTexts | None = None,
        *,
        differences_only: bool = False,
    ) -> None:
        self.context = context
        self.stimuli = as_stimuli(stimuli)
        if isinstance(self.stimuli, Pairs):
            self.stimuli.check_paired("Scoring")
        self.metric = Metric.resolve(metric)
        self.differences_only = differences_only
        as_prompts = self.stimuli.answers is not None or not self.metric.uses_answers
        self.texts = texts or tokenize_stimuli(context, self.stimuli, as_prompts=as_prompts)
        self.metric.check_pairs(self.texts.source)
        if texts is None:
            self.texts.check_meaningful()
            check_text_ties(self.stimuli)

    @property
    def paired_texts(self) -> TokenizedPairs:
        return require_pairs(self.texts, "Patching, of units or of edges,")

    @property
    def pairs(self) -> Pairs:
        return self.paired_texts.stimuli

    @cached_property
    def plan(self) -> ScoringPlan:
        return ScoringPlan.from_texts(self.texts, self.metric, self.differences_only)

    @cached_property
    def spans(self) -> tuple[list[Span], Int[np.ndarray, "span"]]:
        """The spans to score, and the sequence that each belongs to."""
        return make_scored_spans(self.context, self.plan.sequences)

    @cached_property
    def scored(self) -> ScoredSpans:
        return ScoredSpans(
            self.context.runner,
            self.spans[0],
            self.plan.relative,
            self.plan.next_token,
            self.texts.lengths[self.text_indices],
            reports_greedy=self.plan.checks_greedy,
        )

    @cached_property
    def text_indices(self) -> Int[np.ndarray, "span"]:
        return self.plan.texts[self.spans[1]]

    @cached_property
    def sizes(self) -> Int[np.ndarray, "item"]:
        """An estimate of each item's token count in a pass, computed without building the plan."""
        lengths = self.texts.lengths
        groups = self.texts.source.answer_groups if self.metric.uses_answers else ()
        copy_counts = np.array([sum(len(get_answer_members(answer)) for answer in group) for group in groups] or [1])
        if self.context.info.masked and not self.texts.as_prompts:
            copy_counts = copy_counts * lengths
        return np.asarray(self.texts.split_sides(lengths * copy_counts).sum(axis=0))

    def gather_at_steps(self, by_token: np.ndarray, answer_value: int | bool) -> np.ndarray:
        """For each step of `scored`, return the entry that its token has in a flat array over the texts."""
        texts = self.text_indices[self.scored.span_indices]
        positions = self.scored.positions
        is_in_text = positions < self.texts.lengths[texts]
        return np.where(is_in_text, by_token[self.texts.offsets[texts] + positions * is_in_text], answer_value)

    def get_step_mask(self, positions: Positions) -> Bool[np.ndarray, "step"]:
        """Mark the steps at `positions` of each sentence or prompt. None includes the answers."""
        return self.gather_at_steps(self.texts.get_position_mask(positions), positions is None)

    def take(self, items: Int[np.ndarray, "item"]) -> ScoringTask:
        texts = self.texts.take(items)
        return ScoringTask(self.context, texts.stimuli, self.metric, texts, differences_only=self.differences_only)

    def iter_parts(self, n_tokens: int | None = None) -> Iterator[tuple[Int[np.ndarray, "item"], ScoringTask]]:
        """Yield even parts of up to about `n_tokens`, with the items of each. Sorted, so that texts share prefixes."""
        part_count = math.ceil(self.sizes.sum() / (n_tokens or PART_TOKENS))
        if part_count == 1:
            yield np.arange(len(self.stimuli)), self
            return
        order = np.array(sorted(range(len(self.stimuli)), key=self.texts.item_strings.__getitem__))
        part_indices = (self.sizes[order].cumsum() - 1) * part_count // self.sizes.sum()
        for items in np.split(order, np.flatnonzero(np.diff(part_indices)) + 1):
            yield items, self.take(items)

    def set_progress_total(self, progress: tqdm, part: ScoringTask, passes: float) -> None:
        """Set the total of `progress` from one `part`, which is run `passes` times."""
        progress.total = round(len(part.scored.inputs) * passes * len(self.stimuli) / len(part.stimuli))

    def compute_scores(
        self, label: str = "Scoring", make_edits: Callable[[ScoringTask], Sequence[Edit]] = lambda part: ()
    ) -> list[Any]:
        """Return `Scores` or `TextScores`: intact, and under each of the edits that `make_edits` makes for a part."""
        has_token_scores = not (self.texts.as_prompts or self.differences_only)
        text_indices, values, token_values, greedy_flags, answer_lengths = [], [], [], [], []
        with make_progress_bar(label, 0) as progress:
            for items, part in self.iter_parts():
                edits = make_edits(part)
                self.set_progress_total(progress, part, 1 + len(edits))
                outputs = part.run(edits, progress)
                text_indices.append(self.texts.get_text_indices(items))
                values.append(part.reduce_to_values(outputs).reshape(len(outputs), -1))
                if has_token_scores:
                    token_values.append(outputs)
                if part.plan.checks_greedy:
                    greedy_flags.append(part.find_greedy_answers(outputs))
                if (lengths := part.plan.answer_lengths) is not None:
                    answer_lengths.append(lengths)

        text_order = np.concatenate(text_indices)

        def restore_order(parts: list[np.ndarray]) -> np.ndarray:
            return np.concatenate(parts, axis=-1)[..., text_order.argsort()]

        placeholders = [None] * len(outputs)
        tokens = (
            self._make_token_scores(np.concatenate(token_values, axis=1), text_order) if token_values else placeholders
        )
        is_greedy = restore_order(greedy_flags) if greedy_flags else placeholders
        lengths = restore_order(answer_lengths) if len(answer_lengths) == len(values) else None
        provenance = self.context.make_provenance(self.stimuli)
        return [
            self.texts.make_scores(provenance, run_values, self.metric.name, run_tokens, run_flags, lengths)
            for run_values, run_tokens, run_flags in zip(restore_order(values), tokens, is_greedy, strict=True)
        ]

    def run(self, edits: Sequence[Edit], progress: tqdm) -> Outputs:
        return stream_scores(self.context.runner, self.scored, edits, progress)

    def compute_values(self, edits: Sequence[Edit], progress: tqdm) -> Float[np.ndarray, "clean_then_edits side item"]:
        return self.reduce_to_values(self.run(edits, progress))

    def reduce_to_values(self, outputs: Outputs) -> Float[np.ndarray, "run side item"]:
        return self.texts.split_sides(
            np.array([self.plan.compute_scores(totals) for totals in self.sum_per_sequence(outputs)])
        )

    def sum_per_sequence(self, outputs: Outputs) -> Float[np.ndarray, "run sequence"]:
        return np.array([np.bincount(self.spans[1], totals) for totals in self.scored.sum_per_span(outputs)])

    def get_features(self, spans: Int[np.ndarray, "span"], locations: Sequence[HookLocation]) -> Features:
        """Return the activations of `spans` at every token. Every step has a row, but only their rows are valid."""
        adapter = self.context.adapter
        scored = self.scored
        sequences = [scored.inputs[span] for span in spans]
        token_bytes = sum(adapter.get_feature_count(site) for site, _ in locations) * adapter.dtype.itemsize
        remedy = "Use fewer or shorter pairs, or fewer layers and sites."
        check_fits_in_memory(
            token_bytes * sum(map(len, set(sequences))), adapter.device, "The activations to put in", remedy
        )
        rows = np.zeros_like(scored.tokens)
        rows[concatenate_ranges(scored.offsets[spans], scored.input_lengths[spans])], tables = read_token_features(
            self.context.runner, sequences, locations, scored.prompt_lengths[spans]
        )
        return rows, tables

    def find_greedy_answers(self, outputs: Outputs) -> Bool[np.ndarray, "run text"]:
        """Mark the texts that have an answer of which every token is the likeliest one."""
        miss_counts = self.sum_per_sequence(1 - self.scored.get_greedy_flags(outputs))
        return np.array([np.bincount(self.plan.texts, counts == 0) > 0 for counts in miss_counts])

    def _make_token_scores(self, outputs: Outputs, text_order: Int[np.ndarray, "text"]) -> list[TokenScores]:
        """Split `outputs`, which have the tokens of the texts in the order of `listed_texts`."""
        texts = self.texts
        is_scored = texts.scored_mask
        counts = np.add.reduceat(is_scored, texts.offsets, dtype=int)
        values = np.empty(outputs.shape, np.float32)
        values[:, concatenate_ranges((np.cumsum(counts) - counts)[text_order], counts[text_order])] = outputs
        ids, piece_indices = np.unique(
            np.fromiter(chain.from_iterable(texts.tokens), int)[is_scored], return_inverse=True
        )
        has_regions = texts.source.layouts and self.context.tokenizer.has_offsets
        regions = texts.get_regions()[1][is_scored].astype(np.int16) if has_regions else None
        pieces = tuple(self.context.tokenizer.decode_tokens(tuple(ids.tolist())))
        first_position = texts.n_before if self.context.info.masked else 1
        positions = None if texts.source.score_positions is None else texts.positions[is_scored].astype(np.int32)
        piece_indices = piece_indices.astype(np.int32)
        return [TokenScores(first_position, counts, pieces, piece_indices, regions, row, positions) for row in values]
