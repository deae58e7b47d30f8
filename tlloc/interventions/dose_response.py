"""How the effect of an ablation grows with the number of units."""

from dataclasses import dataclass

import numpy as np
lazy import pandas as pd

from tlloc.core.storage import storable
from tlloc.interventions.ablation import Ablation
from tlloc.scoring.metrics import FUNCTION
from tlloc.scoring.scores import Scores, TextScores
from tlloc.units.provenance import Measurement


@storable
@dataclass(frozen=True, eq=False, repr=False)
class DoseCurve(Measurement):
    """An ablation for each number of units. Its table and its plot also compute the loss on unrelated text.

    Attributes:
        effects: The ablations of the top units, with their random controls.
        bottom_effects: The ablations of the lowest-ranked units.
    """

    effects: tuple[Ablation, ...]
    bottom_effects: tuple[Ablation, ...] = ()

    @property
    def ks(self) -> list[int]:
        return [len(effect.units) for effect in self.effects]

    def to_frame(self) -> pd.DataFrame:
        """A row for each k."""
        rows = [e.to_frame().iloc[1].drop("condition").to_dict() for e in self.effects]
        for row, effect in zip(rows, self.effects, strict=True):
            row["random"] = float(np.mean(list(map(get_primary_metric, effect.controls)))) if effect.controls else None
        frame = pd.DataFrame(rows).assign(damage=[effect.damage_if_available() for effect in self.effects])
        if self.bottom_effects:
            frame["bottom"] = [get_primary_metric(effect.ablated) for effect in self.bottom_effects]
            frame["bottom_damage"] = [effect.damage_if_available() for effect in self.bottom_effects]
        frame.insert(0, "k", self.ks)
        return frame

    def _compute_lazy_fields(self) -> None:
        for effect in self.effects + self.bottom_effects:
            effect.damage_if_available()


def get_primary_metric(scores: Scores | TextScores) -> float:
    """Accuracy; under metric="kl", the mean divergence; under a custom metric, its mean on the good prompts.

    For `Texts`, it is the mean score.
    """
    if isinstance(scores, TextScores):
        return float(scores.values.mean())
    if scores.metric == FUNCTION:
        return float(scores.good.mean())
    return scores.accuracy if scores.has_accuracy else float((scores.good + scores.bad).mean() / 2)
