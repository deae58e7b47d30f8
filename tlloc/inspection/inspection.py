"""One unit's page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.files import PathLike
from tlloc.core.storage import storable
from tlloc.interventions.ablation import Ablation
from tlloc.localization.contrast import uses_positive_part
from tlloc.results.interface import Tabular
from tlloc.stats.contrast import compute_effect_size
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.positions import Pooling, Position
from tlloc.units.direction import Direction
from tlloc.units.edge import Edge
from tlloc.units.provenance import Measurement, Provenance
from tlloc.units.unit import Unit
lazy from tlloc.inspection.summary_text import summarize_inspection

REGION_SAMPLE_SIZE = 32  # the number of texts or pairs on which `ByRegion` has effects and attention


@storable
@dataclass(frozen=True, eq=False)
class Example:
    """A text with the unit's activation at each token, and as pooled.

    Attributes:
        read_index: The index in `tokens` of the pooled token; of several, the most active. None if there is none.
    """

    label: str
    tokens: tuple[str, ...]
    values: Float[np.ndarray, "position"]
    pooled: float
    read_index: int | None = None

    @property
    def peak_index(self) -> int:
        """The index of the highest activation. The first token, an outlier, is excluded unless it is the only one."""
        return 1 + int(self.values[1:].argmax()) if len(self.values) > 1 else 0

    @property
    def peak(self) -> float:
        """The activation at `peak_index`."""
        return float(self.values[self.peak_index])


@storable
@dataclass(frozen=True, eq=False)
class ByRegion:
    """A unit in each region. Where no text has one, or nothing can be scored, the values are NaN.

    Attributes:
        activations: The mean at the region's last token. Pairs have two sides, and texts one.
        effects: The fall in the score (of pairs, the good-bad difference) when the unit is zeroed there alone, and its
            95% interval, which is NaN for one text.
        attention: For a head, from each region's last token to the first token, and to each region.
    """

    names: tuple[str, ...]
    activations: Float[np.ndarray, "region side"]
    effects: Float[np.ndarray, "region 3"]
    attention: Float[np.ndarray, "region first_and_region"] | None


@storable
@dataclass(frozen=True)
class Preference:
    """Two classes of text that a unit separates, with its mean activation on each, the higher first."""

    classes: tuple[str, str]
    means: tuple[float, float]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Inspection(Measurement):
    """A unit's page, which displays in a notebook. `to_html(path)` writes it to a file.

    Attributes:
        activations: The unit's pooled, signed activation on each text. Of pairs, the good texts come first.
        examples: The first few texts, or the first few pairs, good then bad.
        most: The texts with the highest `peak` or, for a unit at a position, the highest activation there. `least` has
            those with the lowest, and `in_corpus` the highest peaks of a corpus.
        phenomena: `effect_size` on a sample of each other phenomenon.
        promoted: The tokens whose logits the unit raises directly when it is positive, in standard deviations over
            the vocabulary. For a head, by its output at the first example's `read_index` or, on pairs, by the
            difference between the first good and the first bad text.
        attention: For a head, its pattern on the first text, or on both sides of the first pair.
        effect: The ablation that zeroes this unit alone. None for unpaired sentences, and for a unit at the last token
            of texts without answers.
        head_scores: On random tokens that repeat, a head's mean attention to the "previous token", to the earlier
            copy ("duplicate token") and to the token after that ("induction").
        edges: On pairs of prompts, the strongest edges into and out of a head, or a neuron's MLP.
    """

    unit: Unit | Direction
    pooling: Pooling
    activations: Float[np.ndarray, "text"]
    examples: tuple[Example, ...]
    most: tuple[Example, ...]
    least: tuple[Example, ...]
    phenomena: Mapping[str, float]
    promoted: tuple[tuple[str, float], ...]
    suppressed: tuple[tuple[str, float], ...]
    attention: tuple[Float[np.ndarray, "query key"], ...]
    effect: Ablation | None
    by_region: ByRegion | None = None
    preference: Preference | None = None
    head_scores: Mapping[str, float] = field(default_factory=dict)
    edges: tuple[Edge, ...] = ()
    in_corpus: tuple[Example, ...] = ()

    @property
    def good(self) -> Float[np.ndarray, "good"]:
        """The `activations` on the good texts of pairs."""
        return self.activations[: len(self.pairs.good)]

    @property
    def bad(self) -> Float[np.ndarray, "bad"]:
        """The `activations` on the bad texts of pairs."""
        return self.activations[len(self.pairs.good) :]

    @property
    def summary(self) -> str:
        """A few computed sentences: where the unit is active, on what, what it promotes and what removing it costs."""
        return summarize_inspection(self)

    @property
    def effect_size(self) -> float:
        """Cohen's d of good against bad, as in `localize`: on absolute values, or an ungated neuron's positive part."""
        return compute_rectified_effect_size(self.provenance, self.unit.site, self.activations)

    @property
    def signed_effect_size(self) -> float:
        return compute_effect_size(self.good, self.bad)

    def to_html(self, path: PathLike) -> None:
        """Write the page, which has its own histogram and needs no script."""
        Tabular.to_html(self, path)

    def to_frame(self) -> pd.DataFrame:
        """A row for each text, with its pooled activation."""
        if not isinstance(self.stimuli, Pairs):
            return self._make_stimuli_frame(activation=self.activations)
        return self._make_sentence_frame().assign(activation=self.activations)

    @staticmethod
    def _migrate_fields(fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version <= 3:
            fields["activations"] = np.concatenate([fields.pop("good"), fields.pop("bad")])
        return fields


def get_unit_position(unit: Unit | Direction) -> Position | None:
    return getattr(unit, "position", None)


def compute_rectified_effect_size(provenance: Provenance, site: str, activations: Float[np.ndarray, "text"]) -> float:
    """Compute one unit's Cohen's d as the default contrast does. `activations` has the good texts' first."""
    rectified = activations.clip(min=0) if uses_positive_part(provenance, (site,)) else np.abs(activations)
    return compute_effect_size(*np.split(rectified, [len(provenance.pairs.good)]))
