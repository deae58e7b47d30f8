"""Generates the Python code that reproduces an explorer's view."""

from contextlib import suppress

import tlloc
from tlloc.core.errors import InputError
from tlloc.core.protocol import DEFAULT, PAPER, resolve_protocol
from tlloc.explorer.session import Session
from tlloc.explorer.view import PAGE_PAIRS, View
from tlloc.stimuli.benchmarks import CATALOG, Benchmark
from tlloc.units.sets import Units


def generate_code(session: Session, view: View) -> str:
    """Return the code for `view`. It expects the variable `model` or, without a model, `captures`."""
    protocol = resolve_protocol(session.options["protocol"])
    protocol_option = {DEFAULT: "", PAPER: ", protocol=tlloc.PAPER"}.get(protocol, f", protocol=tlloc.{protocol!r}")
    seed_option = f", seed={session.seed}" if session.seed else ""
    split_call = f".split({(seed_option + protocol_option)[2:]})"
    lines = ["import tlloc", ""]
    ranking = session.get_ranking(view)

    def append_ranking(name: str, suffix: str) -> None:
        if session.model is None:
            lines.append(f"ranking{suffix} = captures[{name!r}].at({view.site!r}).contrast({view.statistic!r})")
            return
        train = f"train{suffix}"
        lines.append(f"{train}, test{suffix} = {_format_pairs(session, name)}{split_call}")
        lines.append(f"{train} = {train}.sample({session.train_pairs}{seed_option})")
        if view.ranking == "contrast":
            capture_call = f"tlloc.capture(model, {train}, {view.site!r}{protocol_option})"
            lines.append(f"ranking{suffix} = {capture_call}.contrast({view.statistic!r})")
        else:
            lines.append(
                f"ranking{suffix} = tlloc.attribute(model, {train}, {view.site!r}, net_of_damage=True{protocol_option})"
            )

    append_ranking(view.phenomenon, "")
    units = session.get_units(view)
    lines.append(
        f"units = ranking.top(n={len(units)})"
        if view.picked is None
        else f"units = tlloc.Units({' '.join(units.names)!r})"
    )
    if session.model is not None and units and session.get_test_pairs(view).paired:
        source = "test"
        if view.tested_on and view.tested_on != view.phenomenon:
            source = _format_pairs(session, view.tested_on) + (
                "" if session.uses_all_pairs_for_testing(view) else f"{split_call}[1]"
            )
        lines.append(f"tested = {source}.sample({session.test_pairs}{seed_option})")
        ablate_options = _format_controls(session, units) + seed_option + protocol_option
        lines.append(f"effect = tlloc.ablate(model, tested, units{ablate_options})")
        lines.append('print(f"loss on unrelated text: {effect.damage:+.3f} nats per token", effect, sep="\\n")')
    else:
        lines.append("print(units)")
    if session.model is not None and view.unit is not None:
        page_size = min(session.test_pairs, PAGE_PAIRS)
        (unit,) = ranking.units_at([view.unit]).names
        lines.append(f"page = tlloc.inspect(model, test.sample({page_size}{seed_option}), {unit!r}{protocol_option})")
    if view.other:
        append_ranking(view.other, "_other")
        lines.append(f"comparison = tlloc.compare(ranking, ranking_other, n={min(view.k, len(ranking.order))})")
        lines.append("print(comparison)")
    return "\n".join(lines)


def _format_controls(session: Session, units: Units) -> str:
    try:
        tlloc.random_controls(units, 1, **session.options)
    except InputError:  # too few other units are left
        return ", controls=0"
    return ""


def _format_pairs(session: Session, name: str) -> str:
    """Refer to the pairs by their benchmark's name if that gives the same pairs, and otherwise write them out."""
    pairs = session.get_pairs(name)
    stimuli = session.initial_phenomena
    if isinstance(stimuli, Benchmark) and stimuli.name in CATALOG and name not in session.pasted:
        # Name the language, so that the code does not read all of MultiBLiMP.
        options = {"language": stimuli.get_language(name)} if stimuli.name == "multiblimp" else {}
        with suppress(InputError, OSError):
            if tlloc.load_benchmark(stimuli.name, **options)[name] == pairs:
                arguments = "".join(f", {key}={value!r}" for key, value in options.items())
                return f"tlloc.load_benchmark({stimuli.name!r}{arguments})[{name!r}]"
    extra_lines = (
        f"    answers={list(pairs.answers)!r},\n" if pairs.answers else "" if pairs.paired else "    paired=False,\n"
    )
    extra_lines += "    exact_answers=True,\n" * pairs.exact_answers
    return f"tlloc.Pairs(\n    {list(pairs.good)!r},\n    {list(pairs.bad)!r},\n{extra_lines})"
