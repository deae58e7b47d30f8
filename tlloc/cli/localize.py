"""`tlloc localize`: its options, and the steps of the main job."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tlloc
from tlloc.cli import options
from tlloc.cli.flags import use_flag_spelling
lazy from tlloc.cli.report import Report, make_output_directory
lazy from tlloc.cli.stimuli import find_pairs
lazy from tlloc.controls.replication import make_folds
lazy from tlloc.core.errors import check_choice
lazy from tlloc.core.protocol import FILLS, resolve_protocol
lazy from tlloc.interventions.intervene import run_intervention
lazy from tlloc.interventions.intervention import Intervention
lazy from tlloc.scoring.model_context import ModelContext
lazy from tlloc.scoring.task import ScoringTask
lazy from tlloc.stimuli.positions import check_names
lazy from tlloc.units.grid import check_percent
lazy from tlloc.units.sites import normalize_sites

_ATTRIBUTION_SAMPLE_SIZE = 100


@use_flag_spelling()
def run_localize_command(
    stimuli: options.StimuliName = "sample/subject_verb_simple",
    model: options.ModelName = "gpt2",
    site: Annotated[
        list[str] | None,
        Option(metavar="SITE", help="resid (the default), attn_out, mlp_out, neuron or head. May be repeated."),
    ] = None,
    percent: Annotated[float, Option(help="The share of all units to select.")] = 1.0,
    pooling: Annotated[
        str | None,
        Option(
            help="Where units are read: last (the default; mean in a masked model), difference, a region and so on."
        ),
    ] = None,
    protocol: Annotated[str, Option(help="default or paper.")] = "default",
    folds: Annotated[int, Option(min=2, help="The number of folds in the consistency check.")] = 2,
    fill: Annotated[str, Option(help="What replaces an ablated unit: zero, mean or resample.")] = "zero",
    controls: Annotated[int, Option(min=0, help="How many random sets to ablate too.")] = 4,
    seed: Annotated[int, Option(min=0, help="The seed for the folds and the random sets.")] = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    revision: options.Revision = None,
    n_devices: options.Devices = 1,
    good: options.GoodColumn = None,
    bad: options.BadColumn = None,
    answers: options.AnswerColumns = None,
    no_answers: Annotated[bool, Option("--no-answers", help="The file holds sentences, not prompts.")] = False,
    exact_answers: options.ExactAnswers = False,
    token_ids: options.TokenIds = None,
    prefix: options.PrefixColumn = None,
    ending: options.EndingColumn = None,
    sentence: Annotated[
        str | None, Option(metavar=options.COLUMN, help="The column of sentences, if each row holds one.")
    ] = None,
    label: Annotated[
        str | None, Option(metavar=options.COLUMN, help="The column that says which of those are good.")
    ] = None,
    labels: Annotated[
        tuple[str, str] | None, Option(metavar="GOOD BAD", help="The file's labels for good and for bad.")
    ] = None,
    item: Annotated[
        list[str] | None,
        Option(metavar=options.COLUMN, help="A column that links a sentence to its partner. May be repeated."),
    ] = None,
    first: Annotated[str | None, Option(help="good or bad, for rows that have no labels but alternate.")] = None,
    unpaired: Annotated[bool, Option("--unpaired", help="The file holds two lists, not pairs.")] = False,
    header: options.Header = None,
    sheet: options.SheetName = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
    out: Annotated[
        Path | None, Option(file_okay=False, help="The output directory, for the units, results and plots.")
    ] = None,
) -> None:
    """Find the units that respond to a phenomenon and the neurons that cause it, and test both on held-out pairs."""
    columns = {"good": good, "bad": bad, "prefix": prefix, "ending": ending, "sentence": sentence, "label": label}
    read_options: dict[str, Any] = {key: options.parse_column(name) for key, name in columns.items()}
    read_options |= {"labels": labels, "first": first, "header": header, "sheet": sheet, "encoding": encoding}
    read_options |= {"answers": False if no_answers else answers and tuple(map(options.parse_column, answers))}
    read_options |= {"item": tuple(map(options.parse_column, item)) if item else None}
    read_options |= {
        "paired": False if unpaired else None,
        "exact_answers": exact_answers or None,
        "token_ids": token_ids,
    }
    pairs = find_pairs(stimuli, **{key: value for key, value in read_options.items() if value is not None})

    # Loading a model is slow, so the options that need no model are validated first.
    sites = _validate_options(pairs, site, percent, pooling, protocol, folds, fill, seed)
    with make_output_directory(out).lock() if out else nullcontext() as output:
        loaded_model = tlloc.load_model(model, device=device, dtype=dtype, revision=revision, n_devices=n_devices)
        # One pair suffices to check that `percent` selects at least one unit.
        tlloc.capture(loaded_model, pairs[:1], sites, protocol=protocol).grid.count_from_percent(percent)

        activations = tlloc.capture(loaded_model, pairs, sites, pooling=pooling, protocol=protocol)
        consistency = tlloc.cross_validate(activations, folds, percent, seed=seed)
        train: Any = slice(None)
        if pairs.paired:
            train, test = (sorted(half.good) for half in activations.pairs.divide([1, 1], activations.protocol, seed))
        ranking = activations[train].contrast()
        report = Report(ranking, ranking.top(percent), consistency)
        if pairs.paired:
            report = _add_ablations(report, loaded_model, activations.pairs[test], fill, controls, seed)
        print(report.to_json() if as_json else report.to_text())
        if output:
            report.save(output)


def _add_ablations(report: Report, model: Any, test: tlloc.Pairs, fill: str, controls: int, seed: int) -> Report:
    """Rank neurons by attribution, and ablate both those and `report.units` on the held-out pairs `test`."""
    train = report.ranking.pairs.sample(_ATTRIBUTION_SAMPLE_SIZE, seed=seed)
    protocol = report.ranking.protocol
    unit_sets = [report.units]
    causal = None
    with suppress(tlloc.InputError):  # as in a mixture of experts, which has no neurons to rank
        causal = tlloc.attribute(model, train, "neuron", net_of_damage=True, protocol=protocol)
        unit_sets.append(causal.top(n=min(len(report.units), max(len(causal.order) // 100, 1))))
    task = ScoringTask(ModelContext(model, protocol), test)
    ablation = Intervention.from_ablation(fill)
    effect, *causal_effects = run_intervention(task, unit_sets, ablation, controls, None, seed, None)
    return replace(report, effect=effect, causal=causal, causal_effect=causal_effects[0] if causal_effects else None)


def _validate_options(
    pairs: tlloc.Pairs,
    site: list[str] | None,
    percent: float,
    pooling: str | None,
    protocol: str,
    folds: int,
    fill: str,
    seed: int,
) -> tuple[str, ...]:
    check_percent(percent)
    check_names(pairs, pooling, "pooling")
    check_choice("fill", fill, FILLS)
    make_folds(pairs, folds, resolve_protocol(protocol), seed)
    return normalize_sites([name.strip() for names in site or ["resid"] for name in names.split(",")])
