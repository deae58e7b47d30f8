"""Summaries of unit sets and directions, for display."""

from collections import Counter
from collections.abc import Sequence
from functools import singledispatch

from tlloc.core.errors import format_name_list
from tlloc.results.formatting import format_count
from tlloc.results.rendering import Summary, summarize
from tlloc.stimuli.views import describe_amount
from tlloc.units.direction import Direction
from tlloc.units.kinds import UnitKind, get_kind
from tlloc.units.provenance import Measurement
from tlloc.units.sets import Units
from tlloc.units.sites import FEATURE, describe_site


def describe_source(result: Measurement) -> str:
    """Describe the model and the stimuli of `result`, and any non-default option."""
    name = f"{result.stimuli.name}, " if result.stimuli.name else ""
    parts = [str(result.model), name + describe_amount(result.stimuli), f"{result.protocol} protocol"]
    if (pooling := getattr(result, "pooling", "all")) != "all" and (pooling != "last" or result.model.masked):
        parts.append(f"pooling {pooling}")
    if result.provenance.left_out:
        cause = "region is empty" if get_kind(getattr(result, "sites", ())).has_activations else "token lengths differ"
        parts.append(f"{result.provenance.left_out:,} more left out, in which the {cause}")
    parts += [sae.name for sae in result.model.autoencoders[:2]]
    if result.model.dtype != "float32":
        parts.append(result.model.dtype)
    if getattr(result, "disjoint_words", False):
        parts.append("folds share no differing word")
    return " · ".join(parts)


def describe_sites(names: Sequence[str]) -> str:
    return " and ".join(describe_site(name) for name in names) or "units"


@summarize.register
def _summarize_units(units: Units) -> Summary:
    return summarize_set(units.kind, units)


@singledispatch
def summarize_set(kind: UnitKind, units: Units) -> Summary:
    facts = [("units", format_name_list(units.names))]
    facts += [("SAE", format_name_list([sae.name for sae in units.autoencoders]))] * (FEATURE in units.sites)
    if len(units) > 1:
        layers = sorted(Counter(unit.layer for unit in units).items())
        facts.append(("by layer", format_name_list([f"L{layer}: {count}" for layer, count in layers])))
    return Summary(format_count(len(units), "unit") + (f" of {units.model}" if units.model else ""), facts)


@summarize.register
def _summarize_direction(direction: Direction) -> Summary:
    rank, width = direction.vectors.shape
    facts = [("size", f"rank {rank}, in {width:,} dimensions")]
    if direction.selection:
        stimuli = direction.selection.stimuli
        source = " · ".join(filter(None, [str(direction.model), stimuli.name, describe_amount(stimuli)]))
        facts.insert(0, ("fitted on", source))
    if direction.points_to:
        facts.append(("points to", direction.points_to))
    if direction.magnitude is not None:
        meaning = "the distance between the classes' means" if direction.selection else "the given vector's norm"
        facts.append(("magnitude", f"{direction.magnitude:.3g}, {meaning}"))
    return Summary(str(direction), facts)
