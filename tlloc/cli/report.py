"""What `tlloc localize` prints and saves."""

import html
import json
import sys
import textwrap
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tlloc.controls.consistency import Consistency
from tlloc.core import storage
from tlloc.core.files import PAGE_HEAD, format_csv_prefix, write_csv, write_page
from tlloc.core.output import OutputDirectory
from tlloc.interventions.ablation import Ablation
from tlloc.localization.plots import plot_ranking
from tlloc.localization.ranking import Ranking
from tlloc.localization.views import describe_statistic, format_means
from tlloc.results.figures import embed_figures
from tlloc.results.interface import Result
from tlloc.scoring.scores import Scores
from tlloc.units.sets import Units
from tlloc.units.views import describe_sites, describe_source

_DISPLAYED_UNIT_COUNT = 5
_MAX_DAMAGE = 1.0  # nats per token
_RESULT_NAMES = ("units", "ranking", "consistency", "ablation", "neurons", "neuron_ablation")
_OUTPUT_FILES = [*(f"{name}.safetensors" for name in _RESULT_NAMES), "units.csv", "plots.html", "summary.json"]


@dataclass(frozen=True)
class Report:
    ranking: Ranking
    units: Units
    consistency: Consistency
    effect: Ablation | None = None  # None for unpaired sentences
    causal: Ranking | None = None
    causal_effect: Ablation | None = None

    def to_text(self) -> str:
        parts = [_format_top_units("UNITS THAT RESPOND", self.ranking, len(self.units)), repr(self.consistency)]
        if not self.effect:
            return "\n\n".join([*parts, "No ablation: accuracy needs pairs, and these are unpaired."])
        self.effect.damage_if_available()  # a display shows it only once it is computed
        parts.append(repr(self.effect))
        conclusions = [_format_conclusion(self.effect, f"{describe_sites(self.ranking.sites)} that respond most")]
        if self.causal and self.causal_effect:
            self.causal_effect.damage_if_available()
            parts += [
                _format_top_units("NEURONS THAT MATTER", self.causal, len(self.causal_effect.units)),
                repr(self.causal_effect),
            ]
            conclusions.append(_format_conclusion(self.causal_effect, "neurons with the largest estimated effect"))
        return "\n\n".join([*parts, "\n".join(textwrap.fill(sentence, 100) for sentence in conclusions)])

    def to_json(self) -> str:
        consistency = self.consistency
        pairs = self.consistency.pairs
        document: dict[str, Any] = {
            "model": asdict(consistency.model),
            "protocol": str(consistency.protocol),
            "pairs": {"name": pairs.name, "good": len(pairs.good), "bad": len(pairs.bad), "digest": pairs.digest},
            "sites": consistency.sites,
            "pooling": consistency.pooling,
            "seed": consistency.seed,
            "statistic": self.ranking.statistic,
            "units": _serialize_top_units(self.ranking, len(self.units)),
            "consistency": {
                "folds": len(consistency.folds),
                "k": consistency.k,
                "consistency": consistency.consistency,
                "control": consistency.control,
                "chance": consistency.chance,
            },
            "ablation": self.effect and _serialize_ablation(self.effect),
            "attribution": None,
        }
        if self.causal and self.causal_effect:
            neurons = _serialize_top_units(self.causal, len(self.causal_effect.units))
            document["attribution"] = {"units": neurons, "ablation": _serialize_ablation(self.causal_effect)}
        return json.dumps(document, indent=2)

    def save(self, output: OutputDirectory) -> None:
        results: dict[str, Result] = {"units": self.units, "ranking": self.ranking, "consistency": self.consistency}
        if self.effect:
            results["ablation"] = self.effect
        if self.causal and self.causal_effect:
            results |= {"neurons": self.causal_effect.units, "neuron_ablation": self.causal_effect}
        for name, result in results.items():
            output.write(f"{name}.safetensors", result.save)
        table = self.ranking.to_frame().head(len(self.units)).drop(columns="constant")
        output.write("units.csv", partial(write_csv, table))
        figures = [r.plot() for r in results.values()]
        figures[1] = plot_ranking(self.ranking, len(self.units))
        summary = f"<pre>{html.escape(self.to_text())}</pre>"
        output.write("plots.html", partial(write_page, summary + embed_figures(*figures)))
        output.write("summary.json", lambda file: file.write_text(self.to_json(), encoding="utf-8"))
        output.remove_outdated()
        print(f"\nSaved to {output.path}", file=sys.stderr)


def _serialize_top_units(ranking: Ranking, n: int) -> list[dict[str, Any]]:
    values = ranking.values.flat[ranking.order[:n]].tolist()
    return [{"unit": str(u), **asdict(u), "value": value} for u, value in zip(ranking.top(n=n), values, strict=True)]


def _format_top_units(heading: str, ranking: Ranking, n: int) -> str:
    lines = [
        heading,
        f"Top {n:,} of {ranking.grid.size:,} {describe_sites(ranking.sites)}, by {describe_statistic(ranking)}",
        f"  from  {describe_source(ranking)}",
    ]
    shown_count = min(n, _DISPLAYED_UNIT_COUNT)
    for unit, means in zip(
        _serialize_top_units(ranking, shown_count), format_means(ranking, shown_count)[1], strict=True
    ):
        suffix = f"   mean {means[0]} on good, {means[1]} on bad" if means else ""
        lines.append(f"  {unit['unit']:<11}{unit['value']:7.2f}{suffix}")
    return "\n".join(lines + [f"  ... and {n - _DISPLAYED_UNIT_COUNT:,} more"] * (n > _DISPLAYED_UNIT_COUNT))


def _format_conclusion(effect: Ablation, noun: str) -> str:
    """State whether the 95% intervals of the accuracy drop, and of its excess over random units, exclude 0."""
    before, after = f"{effect.intact.accuracy:.1%}", f"{effect.ablated.accuracy:.1%}"
    change = f"leaves accuracy at {before}" if before == after else f"takes accuracy from {before} to {after}"
    is_significant = min(effect.drop_interval.low, (effect.excess_drop_interval or effect.drop_interval).low) > 0
    verdict = "the model relies on them" if is_significant else "there is no clear sign that the model needs them"
    if is_significant and (effect.damage_if_available() or 0) > _MAX_DAMAGE:
        verdict = "but it also breaks the model on unrelated text, so the effect may not be specific"
    else:
        verdict = f"so {verdict} for this task"
    return f"On {len(effect.pairs):,} held-out pairs, ablating the {len(effect.units):,} {noun} {change}, {verdict}."


def make_output_directory(path: Path) -> OutputDirectory:
    return OutputDirectory(path, _OUTPUT_FILES, _find_previous_outputs)


def _find_previous_outputs(directory: Path) -> dict[str, str]:
    if not isinstance(storage.read_if_valid(directory / "consistency.safetensors"), Consistency):
        return {}
    prefixes = {
        name: "" for name in _OUTPUT_FILES if name.endswith(".safetensors") and storage.is_valid_file(directory / name)
    }
    summary_prefix = '{\n  "model": {\n    "name"'
    return prefixes | {
        "units.csv": format_csv_prefix(["unit", "site"]),
        "plots.html": PAGE_HEAD,
        "summary.json": summary_prefix,
    }


def _serialize_ablation(effect: Ablation) -> dict[str, Any]:
    return {
        "fill": effect.intervention.fill,
        "pairs": len(effect.pairs),
        "leaked": effect.leaked,
        "intact": _serialize_accuracy(effect.intact),
        "ablated": _serialize_accuracy(effect.ablated),
        "random": [_serialize_accuracy(control) for control in effect.controls],
        "damage": effect.damage,
        "drop": effect.drop,
        "drop_interval": effect.drop_interval,
        "excess_drop": effect.excess_drop,
        "excess_drop_interval": effect.excess_drop_interval,
    }


def _serialize_accuracy(scores: Scores) -> dict[str, Any]:
    return {"accuracy": scores.accuracy, "interval": scores.interval, "ties": scores.ties}
