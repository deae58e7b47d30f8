"""The rankings of each fold, from which consistency is computed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
lazy import pandas as pd

from tlloc.controls.consistency import Consistency
from tlloc.core.errors import NotApplicableError, check_count
from tlloc.core.protocol import Protocol
from tlloc.core.storage import storable
from tlloc.localization.ranking import Ranking
from tlloc.stats.contrast import MIN_SENTENCES
from tlloc.stimuli.folds import Fold
from tlloc.stimuli.pairs import Pairs
from tlloc.units.provenance import Measurement


@storable
@dataclass(frozen=True, eq=False, repr=False)
class FoldRankings(Measurement):
    """A ranking for each fold, and one for its control. They give the consistency at any percentage."""

    seed: int
    disjoint_words: bool
    folds: tuple[Ranking, ...]
    controls: tuple[Ranking, ...]

    def consistency(self, percent: float | None = None, *, n: int | None = None) -> Consistency:
        """Return the `Consistency` at this percentage, as `tlloc.cross_validate` would."""
        first = self.folds[0]
        folds, controls = (
            tuple(ranking.top(percent, n=n) for ranking in rankings) for rankings in (self.folds, self.controls)
        )
        return Consistency(
            self.provenance,
            first.sites,
            first.pooling,
            first.statistic,
            self.seed,
            folds,
            controls,
            self.disjoint_words,
        )

    def compact(self) -> FoldRankings:
        """Return a copy in float32 and without p-values, which takes a tenth of the space."""
        folds, controls = (
            tuple(replace(r, values=r.values.astype(np.float32), t_tests=None) for r in rankings)
            for rankings in (self.folds, self.controls)
        )
        return replace(self, folds=folds, controls=controls)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit, with its value in each fold."""
        grid = self.folds[0].grid
        flat = grid.flat_indices
        columns = {f"fold_{index}": fold.values.flat[flat] for index, fold in enumerate(self.folds, start=1)}
        return grid.describe_units(flat).assign(**columns)


def make_folds(pairs: Pairs, n_folds: int, protocol: Protocol, seed: int, disjoint_words: bool = False) -> list[Fold]:
    """Divide `pairs` into `n_folds` equal folds, each large enough for the contrast and for its control."""
    check_count("folds", n_folds, 2)
    min_size = 2 * MIN_SENTENCES  # the control halves the good sentences
    has_enough = len(pairs.good) >= min_size * n_folds
    folds = pairs.divide([1] * n_folds, protocol, seed, disjoint_words) if has_enough else []
    if not folds or any(len(fold.good) < min_size or len(fold.bad) < MIN_SENTENCES for fold in folds):
        raise NotApplicableError(
            f"Too few pairs: each of {n_folds} folds needs at least {min_size}, for Welch's t and its control, "
            f"and there are {len(pairs):,} in all (those that share a sentence stay in one fold). "
            "Use more pairs or fewer folds."
        )
    return folds


def iter_folds_with_controls(folds: list[Fold]) -> Iterator[tuple[Fold, Fold]]:
    """Yield each of `folds` with its control: its good rows, labelled good and bad alternately.

    The alternation continues across folds, as in the paper's files.
    """
    offset = 0
    for fold in folds:
        yield fold, Fold(fold.good[offset % 2 :: 2], fold.good[1 - offset % 2 :: 2])
        offset += len(fold.good)
