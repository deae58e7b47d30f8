"""Splits an attribution by the position at which a unit is removed."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from tlloc.core.errors import InputError, NotApplicableError
from tlloc.engine import UNTOUCHED, Edit
from tlloc.scoring.task import ScoringTask
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.positions import Position, Positions, check_names


def resolve_ranked_positions(texts: TokenizedTexts, positions: Positions) -> tuple[Position, ...]:
    """Return the listed `positions`; or else each token of texts of one length; or else each region."""
    check_names(texts.stimuli, positions)
    if isinstance(positions, str | tuple):
        return (positions,) if isinstance(positions, str) else tuple(dict.fromkeys(positions))
    if not np.ptp(texts.lengths):
        mask = texts.get_position_mask(positions or slice(texts.n_before, None))
        if not mask.any():
            raise InputError(f"positions={positions!r} selects none of the {texts.lengths[0]} tokens of these texts.")
        return tuple(np.unique(texts.positions[mask]).tolist())
    regions = tuple(name for name in texts.stimuli.regions if texts.get_position_mask(name).any())
    if positions is not None or not regions:
        raise NotApplicableError(
            f"by_position needs positions that mean the same in every text, and these have {texts.lengths.min()} to "
            f"{texts.lengths.max()} tokens. List the positions, as in positions=[-3, -2, -1], or give the texts "
            "regions."
        )
    return regions


def describe_ranked_positions(texts: TokenizedTexts, positions: tuple[Position, ...]) -> tuple[str, ...]:
    """Return the token at each of `positions` if all texts have the same one there, and otherwise ""."""
    tokens = [{tokens[at] for tokens in texts.tokens} if isinstance(at, int) else set() for at in positions]
    return tuple(texts.context.tokenizer.decode_tokens(tuple(ids))[0] if len(ids) == 1 else "" for ids in tokens)


def tag_rows_by_position(
    task: ScoringTask, edit: Edit, positions: tuple[Position, ...]
) -> tuple[Edit, Int[np.ndarray, "row"]]:
    """Give `edit` separate rows for each of `positions`, so that tokens at different ones are never shared.

    Returns:
        The edit, and the index in `positions` of each of its rows.
    """
    assert edit.rows is not None
    token_groups = np.full(len(task.texts.positions), -1)
    for index, position in enumerate(positions):
        mask = task.texts.get_position_mask((position,))
        if (earlier := token_groups[mask].max(initial=-1)) >= 0:
            raise InputError(f"positions {positions[earlier]!r} and {position!r} name the same token. Leave out one.")
        token_groups[mask] = index
    is_edited = edit.rows != UNTOUCHED
    keys = np.stack([edit.rows, task.gather_at_steps(token_groups, -1)])[:, is_edited]
    (table_rows, groups), new_rows = np.unique(keys, axis=1, return_inverse=True)
    rows = np.full_like(edit.rows, UNTOUCHED)
    rows[is_edited] = new_rows.ravel()
    indices = task.context.adapter.to_tensor(table_rows)
    tables = {location: table[indices.to(table.device)] for location, table in edit.tables.items()}
    return replace(edit, rows=rows, tables=tables), groups
