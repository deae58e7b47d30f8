"""Converts an intervention into edits, which define each unit's replacement activation."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tlloc.core.errors import InputError
from tlloc.engine import (
    UNTOUCHED,
    Basis,
    Edit,
    PersistentEdit,
    RedirectedBasis,
    Rows,
    ScoredSpans,
    Span,
    combine_edits,
    compute_mean_values,
    group_units_by_basis,
    make_basis,
    make_grid_bases,
    read_token_features,
)
from tlloc.interventions.intervention import Intervention
from tlloc.scoring.model_context import ModelContext, make_stimuli_key
from tlloc.scoring.pairs import tokenize_stimuli
from tlloc.scoring.pooling import get_pooling_spans
from tlloc.scoring.task import ScoringTask
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.folds import compute_shuffle_key
from tlloc.stimuli.pairs import Stimuli, StimuliLike, as_stimuli, pool_stimuli
from tlloc.stimuli.positions import Position, Positions, TokenPositions, check_names, get_position_names
from tlloc.stimuli.words import canonicalize_text
from tlloc.units.grid import Grid
from tlloc.units.sets import Units
from tlloc.units.unit import Unit

StepMask = Bool[np.ndarray, "step"]

_CACHED_MEAN_COUNT = 16
_MAX_SOURCES = 64  # sentences to resample from, all of whose activations are held at once


def resolve_reference(
    units: Units, fill: str | None, reference: StimuliLike | None, test_stimuli: Stimuli | None
) -> Stimuli | None:
    """Return the stimuli to average over or resample from: the `reference` ones, or those that selected `units`."""
    if fill not in ("mean", "resample"):
        if reference is not None:
            raise InputError("reference is only used with fill='mean' or 'resample'. Pass one, or leave it out.")
        return None
    if reference is not None:
        return as_stimuli(reference, "reference")
    if sources := list(dict.fromkeys(selection.stimuli for selection in units.selections)):
        return sources[0] if len(sources) == 1 else pool_stimuli(sources)
    if fill == "resample":
        return test_stimuli
    raise InputError(
        "fill='mean' needs sentences to average over, and these units were not selected on any. Pass reference=pairs, "
        "or a list of texts."
    )


def compute_site_mean(
    context: ModelContext, reference: Stimuli, positions: Positions, site: str, layer: int
) -> Float[Tensor, "value"]:
    """Return the protocol's mean of a whole site. One pass serves all its layers, and is cached."""

    def compute_means() -> dict[tuple[str, int], Tensor]:
        texts = tokenize_stimuli(context, reference)
        bases = make_grid_bases(context.adapter, Grid(context.info, (site,)))
        per_unit = context.protocol.mean_fill == "per_unit"
        spans = (
            _get_spans_at(texts, positions)
            if per_unit
            else get_pooling_spans(texts, "last")[: len(getattr(reference, "good", reference))]
        )
        means = compute_mean_values(context.runner, spans, list(bases.values()))
        if not per_unit:
            scalar = torch.cat(means).mean()
            means = [scalar.expand_as(mean) for mean in means]
        return dict(zip(bases, means, strict=True))

    key = site, context.info.autoencoders, positions, make_stimuli_key(reference)
    return context.get_or_compute("means", key, compute_means, _CACHED_MEAN_COUNT)[site, layer]


class Editor:
    """Makes an edit for each of `sets`: the target units first, then their controls."""

    def __init__(
        self,
        context: ModelContext,
        sets: Sequence[Units],
        intervention: Intervention,
        reference: Stimuli | None,
        seed: int,
    ) -> None:
        self._context = context
        self._sets = sets
        self._intervention = intervention
        self._reference = reference
        self._seed = seed
        self._source_texts: list[str] = []
        self._tables: dict[tuple[str, int], Tensor] = {}
        context.register_autoencoders(sets[0].autoencoders)
        if intervention.fill == "resample":
            self._read_sources()
        self._position_edits = [self._make_position_edits(index) for index in range(len(sets))]

    def make_global_edits(self) -> list[Edit]:
        """Make each set's edit at every position but BOS, also for units that have a position."""
        return [
            replace(
                self._make_edit(index, units.without_positions()) if units.has_positions else edits[None],
                start=self._context.first_edited_position,
            )
            for index, (units, edits) in enumerate(zip(self._sets, self._position_edits, strict=True))
        ]

    def make_persistent_edits(self) -> list[PersistentEdit]:
        """Make the edits of the first set for any text, one for each position that its units have."""
        positions = self._intervention.positions
        if self._intervention.keep_only and self._sets[0].has_positions:
            raise InputError(
                "keep_only with units at positions needs to see the texts. Use ablate or CachedRun.ablate."
            )
        edits = self._position_edits[0]
        if regions := [*get_position_names(positions), *(position for position in edits if isinstance(position, str))]:
            raise InputError(
                f"ablating and steering see raw text, which has no region {regions[0]!r}. Give token positions, or use "
                "ablate or steer on pairs."
            )
        return [
            PersistentEdit(
                replace(edit, start=self._context.first_edited_position),
                cast(TokenPositions | None, positions if position is None else (position,)),
                follows_last_token=position is None,
            )
            for position, edit in edits.items()
        ]

    def make_task_edits(self, task: ScoringTask) -> list[Edit]:
        """Make the edits for `task`. Both sides of a pair are resampled from one sentence, to add no difference."""
        positions = self._intervention.positions
        if positions is None and not self._source_texts and not self._sets[0].has_positions:
            return self.make_global_edits()
        items = task.texts.item_strings * task.texts.side_count
        rows = (
            self._get_source_rows(task.scored, [items[text] for text in task.text_indices]) if self._source_texts else 0
        )
        masks = {
            position: task.get_step_mask(positions if position is None else (position,))
            for position in {None, *self._sets[0].group_by_position()}
        }
        edits = []
        for index, position_edits in enumerate(self._position_edits):
            parts = [
                (masks[position], edit) for position, edit in position_edits.items()
            ] or self._make_keep_only_edits(index, masks)
            edits.append(combine_edits([replace(edit, rows=np.where(mask, rows, UNTOUCHED)) for mask, edit in parts]))
        return edits

    def make_text_edits(self, scored: ScoredSpans, passages: Sequence[str]) -> list[Edit]:
        """Make the edits at every position of unrelated text, given the passage of each span."""
        edits = self.make_global_edits()
        if not self._source_texts:
            return edits
        rows = self._get_source_rows(scored, [(passage,) for passage in passages])
        return [replace(edit, rows=np.where(scored.positions >= edit.start, rows, UNTOUCHED)) for edit in edits]

    def _make_position_edits(self, set_index: int) -> dict[Position | None, Edit]:
        """Make an edit for each position of a set's units. With `keep_only`, those depend on the texts."""
        units = self._sets[set_index]
        if self._intervention.keep_only and units.has_positions:
            return {}
        groups = units.group_by_position()
        return {position: self._make_edit(set_index, group, position) for position, group in groups.items()}

    def _make_keep_only_edits(
        self, set_index: int, masks: Mapping[Position | None, StepMask]
    ) -> list[tuple[StepMask, Edit]]:
        """Make an edit for each combination of positions that a token has, which ablates all but their units."""
        groups = self._sets[set_index].group_by_position()
        combinations, indices = np.unique([masks[position] for position in groups], axis=1, return_inverse=True)
        parts = []
        for index, is_kept in enumerate(combinations.T):
            kept_units = Units([*group for group in compress(groups.values(), is_kept)], self._context.info)
            parts.append((masks[None] & (indices.ravel() == index), self._make_edit(set_index, kept_units)))
        return parts

    def _make_edit(self, set_index: int, units: Units, position: Position | None = None) -> Edit:
        """Make the edit of `units`, which are those of one set at `position`, without their positions."""
        context = self._context
        fill = self._intervention.fill
        if fill is None:
            edit = self._make_steering_edit(set_index, units, position)
        else:
            bases = self._get_ablated_bases(units)
            edit = Edit(list(bases), tables=self._tables)
            if self._reference is None:
                edit = replace(
                    edit, constants=[context.adapter.to_tensor(np.zeros(1), context.adapter.dtype)] * len(bases)
                )
            elif fill == "mean":
                get_mean = partial(compute_site_mean, context, self._reference, self._intervention.positions)
                edit = replace(edit, constants=[basis.select(get_mean(*location)) for basis, location in bases.items()])
        return self._redirect_edit(edit, set_index) if set_index and self._intervention.redirected else edit

    def _read_sources(self) -> None:
        """Read the activations to resample from."""
        assert self._reference is not None
        context = self._context
        tokens = dict(zip(self._reference.strings, tokenize_stimuli(context, self._reference).tokens, strict=True))
        self._source_texts = sorted(tokens, key=lambda text: compute_shuffle_key(text, self._seed))[:_MAX_SOURCES]
        sequences = [tokens[text] for text in self._source_texts]
        self._lengths = np.array(list(map(len, sequences)))
        sets = [units[:0] if self._intervention.keep_only and units.has_positions else units for units in self._sets]
        locations = {basis.location for units in sets for basis in self._get_ablated_bases(units.without_positions())}
        self._rows, self._tables = read_token_features(context.runner, sequences, locations)

    def _redirect_edit(self, edit: Edit, set_index: int) -> Edit:
        adapter = self._context.adapter
        rng = np.random.default_rng([self._seed, set_index])
        vectors = (rng.standard_normal(adapter.get_feature_count(*basis.location)) for basis in edit.bases)
        directions = (adapter.to_tensor(vector / np.linalg.norm(vector), adapter.dtype) for vector in vectors)
        return replace(
            edit, bases=[RedirectedBasis(b.location, b, d) for b, d in zip(edit.bases, directions, strict=True)]
        )

    def _get_source_rows(self, scored: ScoredSpans, items: Sequence[tuple[str, ...]]) -> Rows:
        source_by_item = {}
        names = list(map(canonicalize_text, self._source_texts))
        for item in set(items):
            item_texts = set(map(canonicalize_text, item))
            if not (candidates := [index for index, name in enumerate(names) if name not in item_texts]):
                raise InputError("fill='resample' needs other sentences than the edited ones. Pass them as reference=.")
            source_by_item[item] = candidates[
                int.from_bytes(compute_shuffle_key(item[0], self._seed)) % len(candidates)
            ]
        sources = np.array([source_by_item[item] for item in items])[scored.span_indices]
        starts = np.cumsum(self._lengths) - self._lengths
        return np.asarray(self._rows[starts[sources] + scored.positions.clip(max=self._lengths[sources] - 1)])

    def _get_ablated_bases(self, units: Units) -> dict[Basis, tuple[str, int]]:
        """Return the bases to ablate for `units`, each with its site and layer."""
        adapter = self._context.adapter
        if not self._intervention.keep_only:
            return {basis: units.kind.get_location(group[0]) for group, basis in group_units_by_basis(adapter, units)}
        grid = Grid(self._context.info, self._intervention.sites)
        is_ablated = grid.is_unit & ~grid.get_unit_mask(units)
        indices = {
            (site, layer): np.flatnonzero(is_ablated[row, columns])
            for row, layer in enumerate(grid.layers)
            for site, columns in grid.columns.items()
        }
        if not is_ablated.any():
            raise InputError("keep_only leaves nothing to ablate: the set has every unit of its sites. Use fewer.")
        return {
            make_basis(adapter, *location, unit_indices): location
            for location, unit_indices in indices.items()
            if len(unit_indices)
        }

    def _make_steering_edit(self, set_index: int, units: Units, position: Position | None) -> Edit:
        """Make a steering edit. A control's units get the amounts of the steered units at the same site."""
        adapter = self._context.adapter
        add = self._intervention.add
        steered = self._sets[0]
        amounts = add if isinstance(add, tuple) else (add,) * len(steered)
        if len(amounts) != len(steered):
            raise InputError(
                f"add has {len(amounts)} entries for {len(steered)} units. Give one number, or one for each."
            )
        queues: dict[tuple[str, Position | None], deque] = defaultdict(deque)
        for unit, amount in zip(steered, amounts, strict=True):
            queues[unit.site, getattr(unit, "position", None)].append(amount)
        amount_by_unit = {}
        for unit in self._sets[set_index]:
            unit_position = getattr(unit, "position", None)
            amount = queues[unit.site, unit_position].popleft()
            key = unit if unit_position is None else replace(unit, position=None)
            if unit_position == position or key not in amount_by_unit:
                amount_by_unit[key] = amount

        def get_values(unit: Any) -> Float[np.ndarray, "value"]:
            vectors = units.kind.get_vectors(unit)
            size = adapter.get_unit_width(unit.site, unit.layer) if vectors is None else len(vectors)
            return _broadcast_amount(unit, amount_by_unit[unit], size)

        groups, bases = zip(*group_units_by_basis(adapter, units), strict=True)
        constants = [adapter.to_tensor(np.concatenate(list(map(get_values, group))), adapter.dtype) for group in groups]
        return Edit(bases, constants, scale=self._intervention.scale)


def _broadcast_amount(unit: Unit, amount: float | tuple[float, ...], size: int) -> Float[np.ndarray, "value"]:
    if np.size(amount) not in (1, size):
        raise InputError(f"add has {np.size(amount)} numbers for {unit}. Give one{f', or {size}' * (size > 1)}.")
    return np.broadcast_to(amount, size)


def _get_spans_at(texts: TokenizedTexts, positions: Positions) -> list[Span]:
    """Return the runs of tokens at `positions`; by default, of all but the special tokens."""
    if positions is None:
        return get_pooling_spans(texts, "mean")
    try:
        check_names(texts.stimuli, positions)
        # Without the special tokens that end a sentence, if that is how the edit counts positions.
        indexed_texts = (
            tokenize_stimuli(texts.context, texts.stimuli, as_prompts=True) if texts.source.answers else texts
        )
        mask = indexed_texts.get_position_mask(positions)
        if not mask.any():
            raise texts.make_empty_region_error([positions])
    except InputError as error:
        raise InputError(f"The mean is taken at the same positions of the reference, and there: {error}") from None
    spans, text_indices = indexed_texts.find_runs(mask)
    return [replace(span, tokens=texts.tokens[text]) for span, text in zip(spans, text_indices, strict=True)]
