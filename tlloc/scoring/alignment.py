"""Maps each token of a text to the token of its partner that supplies its patched activations."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor

from tlloc.core.errors import InputError, NotApplicableError, format_excerpt
from tlloc.engine import UNTOUCHED, Rows
from tlloc.models.model_adapter import HookLocation
from tlloc.scoring.pairs import TokenizedPairs
from tlloc.scoring.task import ScoringTask
from tlloc.scoring.texts import BEFORE
from tlloc.stimuli.positions import Positions


class Alignment:
    """The source steps, on the opposite side, of the spans on one `side` of `task` (0 good, 1 bad).

    Regions match from their ends, for as many tokens as both have. Special tokens and answers match likewise.
    Unless `named`, the regions are the default ones, so that texts of one length match token by token.

    Attributes:
        sources: For each step, the step that it takes activations from, or UNTOUCHED.
        affects_score: The steps at which a patch can change a score.
        unequal: The pairs in which some region has more tokens on one side.
    """

    def __init__(self, task: ScoringTask, side: int, *, named: bool = True) -> None:
        self._task = task
        scored = task.scored
        texts = task.paired_texts
        self._check_answers()
        matches, self.unequal = _match_positions(texts, named)
        text = task.text_indices[scored.span_indices]
        position = scored.positions
        match = task.gather_at_steps(matches, 0)
        match = np.where(
            position < texts.lengths[text], match, position + (texts.lengths[texts.partners] - texts.lengths)[text]
        )

        source = self._find_source_spans(match)
        source[task.text_indices // len(task.pairs) != side] = UNTOUCHED
        self.source_spans = np.unique(source[source >= 0])
        source_by_step = source[scored.span_indices]
        is_usable = (
            (source_by_step >= 0)
            & (match >= 0)
            & (position < scored.reach[scored.span_indices])
            & (match < scored.input_lengths[source_by_step])
        )
        self.sources = np.where(is_usable, scored.offsets[source_by_step] + match, UNTOUCHED)

        if task.context.info.masked:
            differs = np.array(
                [
                    tokens != scored.inputs[source_span]
                    for tokens, source_span in zip(scored.inputs, source, strict=True)
                ]
            )
            self.affects_score = is_usable & (differs[scored.span_indices] | (match != position))
        else:  # both runs are identical on a common prefix
            self.affects_score = is_usable & ((position >= texts.shared_prefixes[text]) | (match != position))

    def get_affected_pairs(self, mask: Bool[np.ndarray, "step"]) -> Bool[np.ndarray, "pair"]:
        """Return a mask of the pairs whose score can change under a patch at the steps in `mask`."""
        task = self._task
        return np.isin(
            np.arange(len(task.pairs)),
            task.text_indices[task.scored.span_indices[mask & self.affects_score]] % len(task.pairs),
        )

    def get_source_activations(self, locations: Sequence[HookLocation]) -> tuple[Rows, dict[HookLocation, Tensor]]:
        """Return the rows and the tables for a patch of `locations` at every step."""
        rows, tables = self._task.get_features(self.source_spans, locations)
        # A user's hook may depend on later tokens, and then a common prefix differs too.
        is_patched = self.sources >= 0 if self._task.context.has_positional_hooks else self.affects_score
        return np.where(is_patched, rows[self.sources], UNTOUCHED), tables

    def _find_source_spans(self, match: Int[np.ndarray, "step"]) -> Int[np.ndarray, "span"]:
        """Find each span's source span. In a masked model it masks the matching token, so the target cannot leak."""
        scored, (_, sequence_indices) = self._task.scored, self._task.spans
        partners = np.roll(np.arange(sequence_indices.max() + 1), (sequence_indices.max() + 1) // 2)[sequence_indices]
        if not self._task.context.info.masked:
            return partners
        span_by_masked_token = {
            key: span for span, key in enumerate(zip(sequence_indices.tolist(), scored.start.tolist(), strict=True))
        }
        source_keys = zip(partners.tolist(), match[scored.offsets + scored.start].tolist(), strict=True)
        return np.array([span_by_masked_token.get(key, UNTOUCHED) for key in source_keys])

    def _check_answers(self) -> None:
        task = self._task
        sequences = task.plan.sequences
        prompts = [task.texts.tokens[text] for text in task.plan.texts]
        for text, sequence, prompt in zip(task.plan.texts, sequences, prompts, strict=True):
            if sequence.tokens[: len(prompt)] != prompt:
                raise InputError(
                    f"Cannot align {format_excerpt(task.texts.strings[text])} with its partner: an answer merges with "
                    "its last token. End the prompt at the end of a word, and begin the answer with the space."
                )


def check_patchable(is_affected: Bool[np.ndarray, "pair"], positions: Positions = None) -> None:
    if not is_affected.any():
        position_clause = "" if positions is None else f" at positions={positions!r}"
        raise NotApplicableError(
            f"A patch{position_clause} cannot matter on these pairs. It changes nothing before good and bad first "
            "differ, and after that it would have to reach a matching token that predicts a scored one. Use prompts "
            "with answers, as in Pairs(['The keys to the door'], ['The key to the door'], answers=[(' are', ' is')])."
        )


def _match_positions(texts: TokenizedPairs, named: bool) -> tuple[Int[np.ndarray, "token"], Bool[np.ndarray, "pair"]]:
    names, regions = texts.get_regions(named)
    cells = (texts.text_indices, regions - BEFORE)
    shape = (len(texts.tokens), len(names) - BEFORE)
    counts, ends = np.zeros(shape, int), np.zeros(shape, int)
    np.add.at(counts, cells, 1)
    np.maximum.at(ends, cells, texts.positions)
    distance_to_end = ends[cells] - texts.positions
    partner_cells = (texts.partners[cells[0]], cells[1])
    unequal = (counts != counts[texts.partners]).any(axis=1)[: texts.item_count]
    return np.where(distance_to_end < counts[partner_cells], ends[partner_cells] - distance_to_end, UNTOUCHED), unequal
