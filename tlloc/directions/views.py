"""The displays of directions and of steering sweeps."""

import numpy as np
import pandas as pd

from tlloc.core.errors import format_excerpt, format_name_list
from tlloc.directions.directions import Directions
from tlloc.directions.steering_sweep import SteeringSweep
from tlloc.results.formatting import format_count
from tlloc.results.rendering import Summary, summarize
from tlloc.stimuli.positions import describe_positions
from tlloc.units.sets import Units
from tlloc.units.views import describe_sites, describe_source


@summarize.register
def _summarize_directions(directions: Directions) -> Summary:
    n_layers, _, rank, width = directions.vectors.shape
    regions = format_name_list(directions.regions)
    if directions.stimuli.regions:
        cells = f"of {n_layers} layers and the regions {regions}"
        usage = "CachedRun(model, other_pairs).patch(directions)"
    else:
        cells = f"of {n_layers} layers, with the pooling {regions!r}"
        usage = "sweep_steering(model, other_prompts, directions[layer])"
    facts = [
        ("fitted on", describe_source(directions) + f" · label {directions.label}" * bool(directions.label)),
        ("one for each", cells),
        ("size", f"rank {rank}, in {width:,} {describe_sites([directions.space])}"),
        ("point to", directions.points_to),
        ("to test them", usage),
    ]
    if empty_cells := [f"[{layer}, {directions.regions[i]!r}]" for layer, i in np.argwhere(~directions.is_fitted)]:
        facts.insert(2, ("empty", f"{format_name_list(empty_cells)}, where the activations have no difference to fit"))
    method = {"das": "DAS", "svd": "SVD"}.get(directions.method, directions.method.replace("_", " "))
    return Summary(f"Directions by {method}", facts)


@summarize.register
def _summarize_sweep(sweep: SteeringSweep) -> Summary:
    first_prompt = sweep.stimuli.strings[0]
    facts = [
        ("prompts", describe_source(sweep)),
        ("texts", describe_generation(sweep)),
        ("strength 1", describe_unit_strength(sweep)),
        ("loss", "mean nats per token under the unsteered model: high for incoherent text, but not for repetition"),
        ("first prompt", format_excerpt(first_prompt, 100)),
    ]
    columns = {"strength": [f"{strength:g}" for strength in sweep.strengths]}
    for name, values in {"loss": sweep.losses, "mean measure": sweep.measures}.items():
        if values is not None:
            columns[name] = ["" if np.isnan(mean) else f"{mean:z.3g}" for mean in pd.DataFrame(values).mean(axis=1)]
    columns["text for the first prompt"] = [format_excerpt(row[0], 100) for row in sweep.texts]
    warnings = []
    if empty_count := int((sweep.token_counts == 0).sum()):
        warnings.append(f"{empty_count:,} of the {sweep.losses.size:,} texts are empty, and so have no loss.")
    if leak_count := Units(sweep.direction).leaks_into(sweep.stimuli):
        warnings.append(f"{leak_count:,} of these prompts are among the texts on which the direction was fitted.")
    rows = list(zip(*columns.values(), strict=True))
    return Summary(format_sweep_title(sweep), facts, list(columns), rows, warnings=warnings)


def format_sweep_title(sweep: SteeringSweep) -> str:
    direction = sweep.direction
    source = f" fitted at {direction.region}" if direction.region else ""
    name = f"L{direction.layer}.{direction.space} direction{source}"
    return f"Steering along the {name}{describe_positions(sweep.positions)}"


def describe_unit_strength(sweep: SteeringSweep) -> str:
    meaning = "the distance between the classes' means" if sweep.direction.selection else "the given vector"
    return f"{meaning}, of norm {sweep.direction.magnitude:.3g}"


def describe_generation(sweep: SteeringSweep) -> str:
    sampling = f"sampled at temperature {sweep.temperature:g}, top_p {sweep.top_p:g}, seed {sweep.seed}"
    return f"up to {format_count(sweep.n_tokens, 'token')}, {sampling if sweep.temperature else 'greedy'}"
