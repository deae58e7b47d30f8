"""Activations stored from one pass, so that further statistics need no model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self, cast

import numpy as np
from jaxtyping import Float, Int
lazy import pandas as pd

from tlloc.core.errors import InputError, check_choice
from tlloc.core.storage import storable
from tlloc.localization.contrast import Contrast, ContrastScores, StatisticLike
from tlloc.localization.ranking import Ranking
from tlloc.stats.contrast import MIN_SENTENCES
from tlloc.stats.rectifier import Rectifier
from tlloc.stats.resampling import sample_signs
from tlloc.stats.sample import Sample
from tlloc.stimuli.folds import Fold, group_by_shared_text
from tlloc.stimuli.pairs import Index
from tlloc.stimuli.positions import Pooling
from tlloc.stimuli.texts import Texts
from tlloc.units.grid import Grid
from tlloc.units.provenance import Measurement
from tlloc.units.sets import Units, UnitsLike


@dataclass(frozen=True, eq=False, repr=False)
class CapturedUnits(Measurement):
    """What the activations of pairs and of texts have in common."""

    sites: tuple[str, ...]
    pooling: Pooling

    @property
    def grid(self) -> Grid:
        return Grid(self.model, self.sites)

    def _select_sites(self, sites: tuple[str, ...], array_fields: tuple[str, ...]) -> Self:
        for site in sites or ("",):
            check_choice("captured site", site, self.sites)
        selected_sites = tuple(site for site in self.sites if site in sites)
        if selected_sites == self.sites:
            return self
        changes: dict[str, Any] = {} if "head" in selected_sites else {"head_vectors": None}
        for name in array_fields:
            changes[name] = self._concatenate(
                [getattr(self, name)[..., self.grid.columns[site]] for site in selected_sites]
            )
        return replace(self, sites=selected_sites, **changes)

    @staticmethod
    def _concatenate(parts: list[Any]) -> Any:
        return np.concatenate(parts, axis=-1)

    def _make_unit_frame(self, units: UnitsLike | None, *arrays: Float[np.ndarray, "text layer unit"]) -> pd.DataFrame:
        indices = self.grid.flat_indices if units is None else self._get_flat_indices(Units(units))
        values = np.concatenate([array.reshape(len(array), -1)[:, indices] for array in arrays])
        return pd.DataFrame(values, columns=self.grid.describe_units(indices)["unit"].tolist())

    def _get_flat_indices(self, units: Units) -> Int[np.ndarray, "unit"]:
        for unit in units.of_model(self.model):
            if unit.site not in self.sites:
                raise InputError(f"{unit} was not captured. Capture again with site={unit.site!r}.")
        return np.array([self.grid.get_flat_index(unit) for unit in units], dtype=np.int64)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class TextActivations(CapturedUnits):
    """Every unit's signed activation on each of some `Texts`. `acts[:500]` selects texts, and `acts.at("head")` a site.

    Attributes:
        values: Laid out as `Activations.good` is.
        head_vectors: If heads were captured, their whole vectors.
    """

    values: Float[np.ndarray, "text layer unit"]
    head_vectors: Float[np.ndarray, "text layer head d"] | None = None

    def at(self, *sites: str) -> Self:
        """Return the activations at some of the captured sites."""
        return self._select_sites(sites, ("values",))

    def contrast(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error that says how to make the pairs that a contrast needs."""
        cast(Texts, self.stimuli).check_paired("A contrast", "pairs of capture")

    def to_frame(self, units: UnitsLike | None = None) -> pd.DataFrame:
        """A row for each text, with its metadata and a column for each of `units` (by default, all)."""
        return self.stimuli.to_frame().join(self._make_unit_frame(units, self.values))

    def __getitem__(self, index: Index) -> TextActivations:
        provenance = replace(self.provenance, stimuli=self.stimuli[index])
        rows = np.atleast_1d(np.arange(len(self.values))[index])
        head_vectors = None if self.head_vectors is None else self.head_vectors[rows]
        return replace(self, provenance=provenance, values=self.values[rows], head_vectors=head_vectors)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Activations(CapturedUnits):
    """Every unit's signed activation on every sentence. `acts[:500]` selects pairs, and `acts.at("head")` a site.

    Attributes:
        good: The activations on the good sentences, as sentence by layer by unit. Several sites are concatenated along
            the last axis, and `grid.columns` gives each one's range. Cells outside `grid.is_unit` are 0.
        bad: The same for the bad sentences.
        head_vectors: If heads were captured, their whole vectors on the good sentences and then on the bad ones.
    """

    good: Float[np.ndarray, "good layer unit"]
    bad: Float[np.ndarray, "bad layer unit"]
    head_vectors: Float[np.ndarray, "sentence layer head d"] | None = None

    @cached_property
    def means(self) -> Float[np.ndarray, "side layer unit"]:
        """Each unit's mean signed activation on the good and on the bad sentences."""
        return np.stack([self.good.mean(0), self.bad.mean(0)])

    def contrast(
        self, statistic: StatisticLike = "welch_t", *, absolute: bool | None = None, tail: str = "good"
    ) -> Ranking:
        """Rank units by how well they separate good and bad sentences. The default is what `localize` gives.

        The ranking keeps these activations in memory for permutation tests; `without_activations` releases them.

        Args:
            statistic: "welch_t", "paired_t", "cohens_d" or "auroc"; "multivariate", for the whole vectors
                of heads; or a function of two arrays, sentence by unit, that gives a number for each unit.
            absolute: True compares absolute values, and False signed ones. The default is absolute values, except for
                the neurons of an ungated MLP, such as GPT-2's: their positive part, unless the protocol is `PAPER`.
            tail: Rank first the units that are higher on "good" sentences, on "bad" ones, or on either ("both").
        """
        contrast = Contrast(statistic, absolute, tail)
        contrast.check_pairs(self.pairs)
        ranking = Ranking.from_contrast(
            self.provenance, self.sites, self.pooling, contrast, self.scored(contrast), self.means
        )
        return replace(ranking, swaps=PermutationSource(self, contrast))

    def scored(self, contrast: Contrast, fold: Fold | None = None, *, control: bool = False) -> ContrastScores:
        """Compute a contrast on a fold's sentences. In a `control`, the fold's bad rows are good sentences too."""
        scored = contrast.compute_from_sample(self.sample(contrast, fold, control=control), self.grid)
        if control or scored.t_tests is None:
            return scored
        rows = fold or self.pairs.locate(slice(None))
        distinct = self.pairs.without_repeats(fold)
        if len(distinct.good) + len(distinct.bad) == len(rows.good) + len(rows.bad):
            return scored
        is_testable = min(len(distinct.good), len(distinct.bad)) >= MIN_SENTENCES
        return scored.replace_tests(
            contrast.compute_from_sample(self.sample(contrast, distinct), self.grid) if is_testable else None
        )

    def sample(self, contrast: Contrast, fold: Fold | None = None, *, control: bool = False) -> Sample:
        rectifier = contrast.get_rectifier(self.provenance, self.sites)
        rows = fold or self.pairs.locate(slice(None))
        if fold is None and not contrast.kind.uses_head_vectors:
            full_sample = Sample(self.good, self.bad, rows.good, rows.bad, rectifier, self.pairs.paired)
            return self._full_samples.setdefault(rectifier, full_sample)
        good, bad = self._split_head_vectors() if contrast.kind.uses_head_vectors else (self.good, self.bad)
        if control and contrast.kind.needs_pairs:
            rows = Fold(rows.good[: len(rows.bad)], rows.bad[: len(rows.good)])
        paired = contrast.kind.needs_pairs or (
            self.pairs.paired and not control and np.array_equal(rows.good, rows.bad)
        )
        return Sample(good, good if control else bad, rows.good, rows.bad, rectifier, paired)

    def at(self, *sites: str) -> Self:
        """Return the activations at some of the captured sites."""
        return self._select_sites(sites, ("good", "bad"))

    def __getitem__(self, index: Index) -> Activations:
        return self.take(self.pairs.locate(index), keep_order=True)

    def take(self, fold: Fold, *, keep_order: bool = False) -> Self:
        """Return the activations of a fold, as `Pairs.take` does for pairs."""
        selection = fold if keep_order else Fold(np.sort(fold.good), np.sort(fold.bad))
        rows = np.concatenate([selection.good, len(self.good) + selection.bad])
        return replace(
            self,
            provenance=replace(self.provenance, stimuli=self.pairs.take(selection, keep_order=True)),
            good=self.good[selection.good],
            bad=self.bad[selection.bad],
            head_vectors=None if self.head_vectors is None else self.head_vectors[rows],
        )

    def to_frame(self, units: UnitsLike | None = None) -> pd.DataFrame:
        """A row for each sentence, with a column for each of `units` (by default, all)."""
        return self._make_sentence_frame().join(self._make_unit_frame(units, self.good, self.bad))

    @cached_property
    def _full_samples(self) -> dict[Rectifier, Sample]:
        """Samples of all the activations, cached so that later statistics reuse their moments."""
        return {}

    def _split_head_vectors(self) -> list[Float[np.ndarray, "sentence layer head d"]]:
        if self.sites != ("head",) or self.head_vectors is None:
            raise InputError("The multivariate contrast is for heads alone. Capture with site='head'.")
        return np.split(self.head_vectors, [len(self.good)])


def check_activations(activations: object, function: str) -> None:
    if isinstance(activations, TextActivations):
        activations.stimuli.check_paired(function)
    if not isinstance(activations, Activations):
        raise InputError(
            f"{function} takes activations, not this {type(activations).__name__}. Pass it tlloc.capture(model, pairs)."
        )


@dataclass(frozen=True)
class PermutationSource:
    """The activations and the contrast behind a ranking, for its permutation test."""

    activations: Activations
    contrast: Contrast

    def compute_null_maxima(self, permutations: int, seed: int) -> Float[np.ndarray, "swap"]:
        activations = self.activations
        activations.pairs.check_paired("Swapping good and bad")
        signs = sample_signs(group_by_shared_text(list(activations.pairs)), permutations, np.random.default_rng(seed))
        return self.contrast.compute_swapped_maxima(activations.sample(self.contrast), activations.grid, signs)
