"""`tlloc circuit`: finds a circuit on half of some prompts, and tests it on the other half."""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tlloc
from tlloc.cli import options
from tlloc.cli.flags import use_flag_spelling
lazy from tlloc.cli.stimuli import find_pairs
lazy from tlloc.core.files import write_page
lazy from tlloc.core.output import OutputDirectory
lazy from tlloc.results.figures import embed_figures
lazy from tlloc.results.rendering import render_html
lazy from tlloc.stimuli.pairs import check_are_prompts

_OUTPUT_FILES = ["circuit.safetensors", "check.safetensors", "edges.csv", "circuit.html", "circuit.json"]


@use_flag_spelling()
def run_circuit_command(
    stimuli: options.StimuliName = "sample/subject_verb_prompts",
    model: options.ModelName = "gpt2",
    n: Annotated[int | None, Option(min=1, help="How many edges; by default 200.")] = None,
    error: Annotated[float | None, Option(help="Instead of --n, the fewest edges that reach this error.")] = None,
    max_pairs: Annotated[int, Option(min=2, help="The most pairs to learn on, and the most to test on.")] = 96,
    metric: Annotated[str, Option(help="Or probability_difference.")] = "log_probability_difference",
    seed: Annotated[int, Option(min=0, help="The seed for the split, the learning and the random edges.")] = 0,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
    revision: options.Revision = None,
    n_devices: options.Devices = 1,
    good: options.GoodColumn = None,
    bad: options.BadColumn = None,
    answers: options.AnswerColumns = None,
    exact_answers: options.ExactAnswers = False,
    token_ids: options.TokenIds = None,
    prefix: options.PrefixColumn = None,
    ending: options.EndingColumn = None,
    header: options.Header = None,
    sheet: options.SheetName = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
    out: Annotated[
        Path | None, Option(file_okay=False, help="The output directory, for the circuit, its test and its graph.")
    ] = None,
) -> None:
    """Learn the edges that carry a task on half of its prompts, and test them on the other half."""
    read_options: dict[str, Any] = {
        "good": options.parse_column(good),
        "bad": options.parse_column(bad),
        "header": header,
    }
    read_options |= {
        "answers": answers and tuple(map(options.parse_column, answers)),
        "exact_answers": exact_answers or None,
    }
    read_options |= {"sheet": sheet, "encoding": encoding, "token_ids": token_ids}
    read_options |= {"prefix": options.parse_column(prefix), "ending": options.parse_column(ending)}
    pairs = find_pairs(stimuli, **{key: value for key, value in read_options.items() if value is not None})
    check_are_prompts(pairs)
    train, test = (half.sample(max_pairs, seed=seed) for half in pairs.split(seed=seed))
    with OutputDirectory(out, _OUTPUT_FILES, lambda directory: {}).lock() if out else nullcontext() as output:
        loaded_model = tlloc.load_model(model, device=device, dtype=dtype, revision=revision, n_devices=n_devices)
        edges = tlloc.find_circuit(loaded_model, train, n=n, error=error, metric=metric, seed=seed)
        check = tlloc.check_circuit(loaded_model, test, edges, metric=metric, seed=seed)
        document = json.dumps(_make_json_document(edges, check, seed), indent=2)
        print(document if as_json else f"{edges!r}\n\n{check!r}")
        if output:
            output.write("circuit.safetensors", edges.save)
            output.write("check.safetensors", check.save)
            output.write("edges.csv", edges.to_csv)
            output.write(
                "circuit.html", partial(write_page, render_html(check) + embed_figures(edges.plot(), check.plot()))
            )
            output.write("circuit.json", lambda file: file.write_text(document, encoding="utf-8"))
            print(f"\nSaved to {output.path}", file=sys.stderr)


def _make_json_document(edges: tlloc.Units, check: tlloc.CircuitCheck, seed: int) -> dict[str, Any]:
    train = edges.selections[0].stimuli
    return {
        "model": asdict(check.model),
        "pairs": {"name": train.name, "train": len(train), "test": len(check.pairs)},
        "seed": seed,
        "edges": edges.to_frame().drop(columns="unit").to_dict("records"),
        **{name: getattr(check, name) for name in ("faithfulness", "error")},
        "curves": json.loads(check.to_frame().to_json(orient="records")),
    }
