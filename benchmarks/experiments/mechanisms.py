"""Do kinds of agreement share a mechanism? Finds units, directions and a circuit on each task, and tests them on all.

The test prompts have other content words than the training prompts. docs/is-it-agreement.md has the results.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from plotly import express

import tlloc
from tlloc.circuits.check import restore_edges
from tlloc.stimuli.benchmarks.sample import PATTERNS, WORDS

AGREEMENT = ["subject_verb", "anaphor", "determiner_noun"]
TASKS = [*AGREEMENT, "negative_polarity", "filler_gap", "verb_form"]
POSITIONS = {"at the cue": "difference", "at the prediction": "last"}


def split_prompts(task, n):
    return tlloc.Template(PATTERNS["prompts"][f"{task}_prompts"], WORDS).split(n, shared=["prep", "be", "determiner"])


def find_responsive_units(model, prompts):
    """The paper's method: the top 1% of residual units, at the end of grammatical and ungrammatical sentences."""
    sides = (
        [text + answers[side] for text, answers in zip(prompts.good, prompts.answers, strict=True)] for side in (0, 1)
    )
    return tlloc.localize(model, tlloc.Pairs(*sides)).top(percent=1)


def measure_transfer(model, n_pairs, n_edges):
    """Yield a row for each measure, source task and target task, with its value and the chance level."""
    sets = {task: split_prompts(task, n_pairs) for task in TASKS}
    n_layers = model.cfg.n_layers
    runs = {task: tlloc.CachedRun(model, test) for task, (_, test) in sets.items()}
    test_units = {task: find_responsive_units(model, test) for task, (_, test) in sets.items()}
    for source, (train, _) in sets.items():
        units = find_responsive_units(model, train)
        directions = tlloc.find_directions(model, train, method="svd")
        ablation = runs[source].ablate(units, controls=0)
        accuracy = (
            f"accuracy {ablation.intact.accuracy:.0%}, and {ablation.ablated.accuracy:.0%} without its responsive units"
        )
        print(f"{source}: {accuracy}, which cost {ablation.damage:.2f} nats per token of other text", flush=True)
        neurons = {
            label: tlloc.attribute(model, train, "neuron", method="patching", positions=position).top(percent=0.25)
            for label, position in POSITIONS.items()
        }
        vectors = (
            directions[n_layers // 4, directions.regions[0]],
            directions[n_layers * 5 // 6, directions.regions[-1]],
        )
        circuit = tlloc.find_circuit(model, train, n=n_edges)
        for target, run in runs.items():

            def make_row(name, selected, random, patch=run.patch, tasks=(source, target), **options):
                return name, *tasks, *(float(patch(members, **options).values) for members in (selected, random))

            yield "responsive units", source, target, len(units & test_units[target]) / len(units), 0.01
            for (label, position), direction in zip(POSITIONS.items(), vectors, strict=True):
                yield make_row(
                    f"neurons {label}", neurons[label], *tlloc.random_controls(neurons[label], 1), positions=position
                )
                yield make_row(
                    f"direction {label}", direction, make_random_direction(direction), positions=f"{position}:last"
                )
            yield make_row("circuit", circuit, *tlloc.random_controls(circuit, 1), patch=partial(restore_edges, run))


def make_random_direction(direction):
    vectors = np.random.default_rng(0).standard_normal(direction.vectors.shape)
    return tlloc.Direction(**vars(direction) | {"vectors": vectors / np.linalg.norm(vectors)})


def get_task_group(row):
    tasks = {row.source, row.target}
    if len(tasks) == 1:
        return "same kind" if row.source in AGREEMENT else None
    if tasks <= set(AGREEMENT):
        return "either, and determiner-noun" if "determiner_noun" in tasks else "subject-verb and anaphor"
    return "agreement and other" if tasks & set(AGREEMENT) else None


def plot_heatmaps(frame, model):
    names = [
        "responsive units",
        *(f"{kind} {label}" for kind, label in product(("neurons", "direction"), POSITIONS)),
        "circuit",
    ]
    names = [names[index] for index in (0, 1, 3, 5, 2, 4)]
    values = frame.set_index(["measure", "source", "target"])["value"].to_xarray()
    values = values.sel(measure=names, source=TASKS, target=TASKS).rename(source="found on", target="tested on")
    options = {"facet_col": "measure", "facet_col_wrap": 3, "zmin": 0, "zmax": 1, "color_continuous_scale": "Blues"}
    figure = express.imshow(
        values, text_auto=".2f", title=f"What each task's parts do in the others, in {model}", **options
    )
    return figure.for_each_annotation(lambda title: title.update(text=title.text.partition("=")[2]))


def main(model: str = "gpt2", pairs: int = 48, edges: int = 200, figure: str = "", table: str = ""):
    rows = measure_transfer(tlloc.load_model(model), pairs, edges)
    frame = pd.DataFrame(rows, columns=["measure", "source", "target", "value", "chance"])
    if table:
        frame.to_csv(table, index=False)
    means = frame.assign(group=list(map(get_task_group, frame.itertuples()))).pivot_table(
        "value", "measure", "group", sort=False
    )
    print(means.assign(chance=frame.groupby("measure")["chance"].mean()).round(2).to_string())
    if figure:
        plot_heatmaps(frame, model).write_image(figure, width=1050, height=760)
