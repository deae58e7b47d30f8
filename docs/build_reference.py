"""Writes reference.md from the docstrings.

python docs/build_reference.py
"""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import tlloc
from tlloc.results.interface import Result, Tabular
from tlloc.scoring.scores import ItemScores

MOST_USED = {
    "load_model": "Load a model",
    "load_benchmark": "Load published or built-in minimal pairs",
    "read_pairs": "Read your own pairs from a file",
    "Pairs": "Write pairs in Python, and split them",
    "Texts": "Start from one prompt, or from texts without partners",
    "localize": "Find the units that respond to a phenomenon",
    "attribute": "Find the units or edges that the model needs for it",
    "ablate": "Switch units off, and measure the effect",
    "CachedRun": "Ablate, steer and patch many times on the same pairs",
    "find_circuit": "Trace how heads and MLPs connect",
    "find_directions": "Find the direction that stores a variable",
    "inspect": "See what one unit does",
    "explore": "Do all this by pointing and clicking, in a notebook",
}
SECTIONS = {
    "What most users need": " ".join(MOST_USED),
    "Models and stimuli": "model_revision read_texts Chat Template Benchmark tokenize",
    "Finding and comparing units": "capture cross_validate rank_folds overlap compare Unit Edge Direction Units",
    "Testing units": """score ablating steer steering generate next_tokens sweep_steering dose_curve
        check_estimates check_circuit random_controls""",
    "Controls": """stability consistency_curve covariates control_for honest_overlap specificity cross_ablate
        across_training""",
    "Exploring and studies": "Explorer run_study plan_study Study load",
    "Protocols and errors": "Protocol InputError NotApplicableError",
}
NOT_DESCRIBED = {"DEFAULT", "PAPER", "aggregate"}  # two values of Protocol, and a section of its own


def format_signature(function):
    """Format the signature of `function` without annotations, and with the default protocol by its name."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    unannotated = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return str(unannotated).replace(repr(tlloc.DEFAULT), "DEFAULT")


def format_docstring(value):
    """Return the docstring of `value`, with its Args and Attributes as a Markdown list."""
    text, *lists = re.split(r"\n\n(?:Args|Attributes):\n", inspect.cleandoc(value.__doc__ or ""))
    entries = [entry for part in lists for entry in re.split(r"\n(?=\w)", textwrap.dedent(part))]
    bullets = ["- `{}`: {}".format(*" ".join(entry.split()).split(": ", 1)) for entry in entries]
    return "\n\n".join(filter(None, [text, "\n".join(bullets)]))


def iter_member_entries(cls):
    bases = [base for base in cls.__mro__ if base is cls or base is ItemScores]
    for name, member in {**vars(base) for base in reversed(bases)}.items():
        if name.startswith("_") or name == "to_frame" or not getattr(member, "__doc__", None):
            continue
        if inspect.isfunction(member):
            yield f"**`.{name}{format_signature(member)}`** {format_docstring(member)}"
        elif isinstance(member, property | cached_property):
            yield f"**`.{name}`** {format_docstring(member)}"


def format_entry(name, value):
    has_constructor = name in ("Pairs", "Texts", "Chat", "Template", "Unit", "Units", "CachedRun", "Protocol")
    call = format_signature(value) if has_constructor or not inspect.isclass(value) else ""
    parts = [f"### {name}", f"`{name}{call}`" if call else "", format_docstring(value)]
    return [part for part in (*parts, *(iter_member_entries(value) if inspect.isclass(value) else ())) if part]


def format_link(title):
    return f"[{title}](#{re.sub(r'[^\w-]', '', title.lower().replace(' ', '-'))})"


def build_reference():
    sections = {title: {name: getattr(tlloc, name) for name in names.split()} for title, names in SECTIONS.items()}
    listed_names = NOT_DESCRIBED.union(*sections.values())
    sections["tlloc.aggregate"] = {name: getattr(tlloc.aggregate, name) for name in tlloc.aggregate.__all__}
    result_classes = {name: getattr(tlloc, name) for name in sorted(set(tlloc.__all__) - listed_names)}
    assert all(map(inspect.isclass, result_classes.values())), (
        f"Give these a section: {[n for n in result_classes if n.islower()]}"
    )
    sections["Results"] = result_classes

    shared_methods = ["Every result has these methods.", "**`.to_frame()`** " + format_docstring(Tabular.to_frame)]
    shared_methods += [next(iter_member_entries(Tabular)), *iter_member_entries(Result)]
    rows = [f"| {purpose} | [`{name}`](#{name.lower()}) |" for name, purpose in MOST_USED.items()]
    parts = ["# Reference", "\n".join(["| To | Use |", "|---|---|", *rows])]
    parts += ["The other sections are " + ", ".join(map(format_link, list(sections)[1:])) + "."]
    parts += ["This page is built from the docstrings by `python docs/build_reference.py`."]
    for title, values in sections.items():
        parts += [f"## {title}", *(shared_methods if title == "Results" else ())]
        parts += [*format_entry(name, value) for name, value in values.items()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(build_reference(), encoding="utf-8")
