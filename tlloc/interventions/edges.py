"""Patches sets of edges on a task."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from tlloc.core.errors import NotApplicableError
from tlloc.core.progress import make_progress_bar
from tlloc.engine import UNTOUCHED, EdgeEdit, EdgeIndex, check_has_edges, find_connected_edges, get_table_locations
from tlloc.scoring.alignment import Alignment
from tlloc.scoring.task import ScoringTask
from tlloc.stimuli.pairs import check_are_prompts
from tlloc.stimuli.positions import Positions
from tlloc.units.edge import Edge

_CORRUPT_ADVICE = 'To measure what these edges carry in the intact model, patch them with direction="corrupt".'


class DisconnectedEdgesError(NotApplicableError):
    """Restoring the edges gives the bad run by construction, since no path of them joins the input to the logits."""


def get_equal_length_mask(task: ScoringTask) -> Bool[np.ndarray, "pair"]:
    """Return a mask of the pairs whose two prompts have the same number of tokens."""
    task.stimuli.check_paired("An edge")
    if not task.texts.as_prompts:
        check_are_prompts(task.pairs)
    check_has_edges(task.context.runner, max(task.texts.tokens, key=len))
    good, bad = task.texts.lengths.reshape(2, -1)
    if not (good == bad).any():
        raise NotApplicableError(
            "Edges need pairs whose two prompts have equally many tokens, and none of these does. Check them with "
            "tlloc.tokenize, and choose words of equal length."
        )
    return np.asarray(good == bad)


class EdgePatcher:
    """Holds the bad runs' outputs, which every set of edges needs. All passes are over the good prompts."""

    def __init__(self, task: ScoringTask) -> None:
        self.task = task
        self.is_equal_length = get_equal_length_mask(task)
        self.alignment = Alignment(task, 0, named=False)
        rows, self._tables = self.alignment.get_source_activations(get_table_locations(task.context.adapter))
        self._rows = np.where(
            np.tile(self.is_equal_length, 2)[task.text_indices[task.scored.span_indices]], rows, UNTOUCHED
        )

    def check_edges_connected(self, edges: Sequence[Edge]) -> None:
        if not (connected := find_connected_edges(self.task.context.adapter, edges)):
            raise DisconnectedEdgesError(
                "No path of these edges leads from embed to the logits, so restoring them gives exactly 0 whatever "
                f"they do. {_CORRUPT_ADVICE}"
            )
        differs, is_scored = self._get_path_ends()
        changes_position = any(edges[index].target.input in ("k", "v") for index in connected)
        if not (changes_position or (differs & is_scored & (self._rows != UNTOUCHED)).any()):
            raise DisconnectedEdgesError(
                "Good and bad end in the same token, and no path of these edges goes through a head's keys or values, "
                f"which alone read earlier tokens. So restoring them gives exactly 0. {_CORRUPT_ADVICE}"
            )

    def check_positions_connected(self, masks: Sequence[Bool[np.ndarray, "step"]], positions: Positions) -> None:
        """Require a mask that covers both ends of a path: a token that differs, and a step whose logits are scored."""
        differs, is_scored = self._get_path_ends()
        for mask in masks:
            if (
                self.alignment.get_affected_pairs(mask & differs)
                & self.alignment.get_affected_pairs(mask & is_scored)
                & self.is_equal_length
            ).any():
                return
        where = "one position or region at a time" if len(masks) > 1 else f"positions={positions!r}"
        raise NotApplicableError(
            f"Edges restored at {where} have no path to the logits, and give exactly 0: the positions must include "
            f"both a token at which good and bad differ and the prompt's last token. {_CORRUPT_ADVICE}"
        )

    def make_edit(
        self, edge_index: EdgeIndex, weights: Float[Tensor, "edge"], mask: Bool[np.ndarray, "step"]
    ) -> EdgeEdit:
        rows = np.where(self._rows == UNTOUCHED, UNTOUCHED, 2 * self._rows + mask)
        return EdgeEdit(edge_index=edge_index, weights=weights, tables=self._tables, rows=rows)

    def compute_score_changes(
        self, sets: Sequence[Sequence[Edge]], masks: Sequence[Bool[np.ndarray, "step"]], direction: str
    ) -> Float[np.ndarray, "set mask pair"]:
        """Return the change from the bad score if the edges are restored, or from the good one if corrupted."""
        task = self.task
        adapter = self.task.context.adapter
        corrupt = direction == "corrupt"
        changes = []
        with make_progress_bar("Patching", len(task.scored.inputs) * len(sets) * (1 + len(masks))) as progress:
            for edges in sets:  # one at a time, since an EdgeIndex holds copies of weights
                edge_index = EdgeIndex(adapter, edges, corrupt)
                weights = adapter.to_tensor(np.ones(len(edges)), adapter.dtype)
                values = task.compute_values([self.make_edit(edge_index, weights, mask) for mask in masks], progress)
                changes.append((values[1:, 0] - values[0, 0 if corrupt else 1]) * self.is_equal_length)
        return np.array(changes)

    def _get_path_ends(self) -> tuple[Bool[np.ndarray, "step"], Bool[np.ndarray, "step"]]:
        """Return masks of the tokens that differ between good and bad, and of those whose logits are scored."""
        task, scored = self.task, self.task.scored
        prompt_lengths = task.texts.lengths[task.text_indices[scored.span_indices]]
        return scored.tokens != scored.tokens[self.alignment.sources], scored.positions >= prompt_lengths - 1
