"""The result of ablating or steering units."""

import typing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from tlloc.core.errors import ModelUnavailableError
from tlloc.core.storage import make_transient_field, storable
from tlloc.interventions.intervention import Intervention
from tlloc.scoring.metrics import KL
from tlloc.scoring.scores import ItemScores, Scores, TextScores
from tlloc.stats.intervals import Interval, compute_mean_interval, compute_paired_difference_interval
from tlloc.stimuli.pairs import Stimuli
from tlloc.units.provenance import Measurement
from tlloc.units.sets import Units


class DamageSource(typing.Protocol):
    def get_unit_damage(self) -> float: ...
    def get_control_damages(self) -> list[float]: ...


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Ablation(Measurement):
    """Scores with the model intact, with some units ablated or steered, and with random units so edited.

    Accuracies and drops run from 0 to 1. Intervals are 95%, over pairs, for these very unit sets.

    Attributes:
        reference: The pairs that a fill was averaged over, or resampled from.
        known_damage: The rises in loss on unrelated text that have been computed so far, by condition.
        intact: `Scores` of pairs, or `TextScores` of texts, as are `ablated` and each of `controls`.
        controls: The scores for each of the random sets, which are in `control_units`.
        meter: Computes `damage` on first use, as long as the model is loaded. It is not saved.
    """

    units: Units
    intervention: Intervention
    reference: Stimuli | None
    seed: int
    intact: Any
    ablated: Any
    controls: tuple[Any, ...]
    control_units: tuple[Units, ...]
    known_damage: dict[str, float] = field(default_factory=dict)
    meter: DamageSource | None = make_transient_field()

    @property
    def damage(self) -> float:
        """The rise in loss on unrelated text, in nats per token, when this edit is made at every position but BOS.

        It is computed on first access, which requires that the model is still loaded and unchanged.
        """
        if "ablated" not in self.known_damage:
            self.known_damage["ablated"] = self._required_meter.get_unit_damage()
        return self.known_damage["ablated"]

    @property
    def control_damage(self) -> list[float]:
        """The rise in loss on unrelated text for each random set."""
        names = list(self.conditions)[2:]
        if not self.known_damage.keys() >= set(names):
            self.known_damage.update(zip(names, self._required_meter.get_control_damages(), strict=True))
        return [self.known_damage[name] for name in names]

    def damage_if_available(self) -> float | None:
        """Return `damage`, or None if it was not computed while the model was loaded and unchanged."""
        try:
            return self.damage
        except ModelUnavailableError:
            return None

    @property
    def flipped(self) -> Stimuli:
        """The pairs that were right, and are wrong under the edit."""
        return self.stimuli[self._compute_losses(self.ablated) > 0]

    @property
    def recovered(self) -> Stimuli:
        """The pairs that were wrong, and are right under the edit."""
        return self.stimuli[self._compute_losses(self.ablated) < 0]

    @property
    def difference_drop(self) -> float:
        """The fall in the mean log-probability difference between good and bad; for `Texts`, in the mean score.

        It moves long before accuracy does.
        """
        return float(self.intact.objective.mean() - self.ablated.objective.mean())

    @property
    def difference_drop_interval(self) -> Interval:
        return compute_mean_interval((self.intact.objective - self.ablated.objective)[self._distinct_indices])

    @property
    def drop(self) -> float:
        """The intact accuracy minus the ablated accuracy."""
        return self.intact.accuracy - self.ablated.accuracy

    @property
    def drop_interval(self) -> Interval:
        return compute_paired_difference_interval(self._compute_losses(self.ablated)[self._distinct_indices])

    @property
    def control_accuracy(self) -> float | None:
        """The mean accuracy with random units ablated; None without controls."""
        return float(np.mean([control.accuracy for control in self.controls])) if self.controls else None

    @property
    def excess_drop(self) -> float | None:
        """How much more accuracy these units cost than the random ones do on average."""
        return None if self.control_accuracy is None else self.control_accuracy - self.ablated.accuracy

    @property
    def excess_drop_interval(self) -> Interval | None:
        if not self.controls:
            return None
        control_losses = np.mean([self._compute_losses(control) for control in self.controls], axis=0)
        return compute_paired_difference_interval(
            (self._compute_losses(self.ablated) - control_losses)[self._distinct_indices]
        )

    @cached_property
    def leaked(self) -> int:
        """How many of the tested pairs share a sentence with those that selected the units."""
        return self.units.leaks_into(self.stimuli)

    @property
    def held_out(self) -> bool:
        """False if the test is circular: some of its sentences also selected the units."""
        return self.leaked == 0

    @property
    def conditions(self) -> dict[str, Any]:
        control_scores = {f"random {index}": control for index, control in enumerate(self.controls, start=1)}
        return {"intact": self.intact, "ablated": self.ablated, **control_scores}

    def figures(self) -> dict[str, float | None]:
        """Return the main numbers as a row of a table, with accuracies in percent."""
        control_percent = None if self.control_accuracy is None else 100 * self.control_accuracy
        accuracies = {
            "intact": 100 * self.intact.accuracy,
            "ablated": 100 * self.ablated.accuracy,
            "random": control_percent,
        }
        drop = dict(
            zip(("drop", "drop_low", "drop_high"), (100 * x for x in (self.drop, *self.drop_interval)), strict=True)
        )
        nats = {"difference": self.intact.mean_difference, "difference_drop": self.difference_drop}
        counts = {"k": len(self.units), "pairs": len(self.pairs), "leaked": self.leaked}
        return {**accuracies, **drop, **nats, "damage": self.damage_if_available(), **counts}

    def to_frame(self) -> pd.DataFrame:
        """A row for each condition. Each pair's scores are in `intact.to_frame()` and the like.

        A custom metric has no accuracy. Its columns are its means on the `good` and the `bad` prompts, their
        `difference`, and the `change` of `good` from the intact model's. `Texts` have the mean `score`, its `change`
        and, where they are defined, the `loss` per token and the `accuracy`.
        """
        if isinstance(self.intact, TextScores) or not self.intact.has_accuracy:
            records = [{"condition": name, **self._summarize_scores(s)} for name, s in self.conditions.items()]
            return pd.DataFrame(records).assign(held_out=self.held_out)
        rows: list[tuple[object, ...]] = []
        for condition, scores in self.conditions.items():
            losses = self._compute_losses(scores)
            drop = (
                (0.0, 0.0)
                if condition == "intact"
                else compute_paired_difference_interval(losses[self._distinct_indices])
            )
            rows.append((condition, scores.accuracy, *scores.interval, losses.mean(), *drop, scores.ties))
            rows[-1] += (scores.mean_difference, *scores.difference_interval)
        columns = ["condition", "accuracy", "accuracy_low", "accuracy_high", "drop", "drop_low", "drop_high", "ties"]
        columns += ["difference", "difference_low", "difference_high"]
        return pd.DataFrame(rows, columns=columns).assign(held_out=self.held_out)

    @property
    def _required_meter(self) -> DamageSource:
        if self.meter is None:
            raise ModelUnavailableError(
                "Damage needs the model, which a loaded or copied result lacks. Compute it again."
            )
        return self.meter

    def _compute_lazy_fields(self) -> None:
        self.damage_if_available()

    def _summarize_scores(self, scores: Scores | TextScores) -> dict[str, float]:
        """Return one condition's row of `to_frame`, for texts or for a metric that has no accuracy."""
        if isinstance(scores, TextScores):
            return self._summarize_texts(scores)
        if scores.metric == KL:
            return self._summarize_columns(kl=(scores.good + scores.bad) / 2)
        change = scores.good - self.intact.good
        return self._summarize_columns(good=scores.good, bad=scores.bad, change=change, difference=scores.difference)

    def _summarize_texts(self, scores: TextScores) -> dict[str, float]:
        summary = self._summarize_columns(score=scores.values, change=scores.values - self.intact.values)
        if scores.loss is not None:
            summary["loss"] = scores.loss
        if scores.has_accuracy:
            summary["accuracy"] = scores.accuracy
            summary["accuracy_low"], summary["accuracy_high"] = scores.interval
        return summary

    def _summarize_columns(self, **columns: Float[np.ndarray, "item"]) -> dict[str, float]:
        summary: dict[str, float] = {}
        for name, values in columns.items():
            low, high = compute_mean_interval(values[self._distinct_indices])
            summary |= {name: float(values.mean()), f"{name}_low": low, f"{name}_high": high}
        return summary

    def _compute_losses(self, scores: ItemScores) -> Float[np.ndarray, "pair"]:
        """Return 1 for each pair that became wrong under `scores`, and -1 for each that became right."""
        return self.intact.correct.astype(float) - scores.correct
