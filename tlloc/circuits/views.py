"""Summaries of a circuit and of its test, for display."""

from tlloc.circuits.circuit_check import CircuitCheck
from tlloc.interventions.views import get_leak_warnings, get_patch_notes
from tlloc.results.formatting import format_count
from tlloc.results.rendering import MAX_DISPLAY_ROWS, Summary, summarize
from tlloc.units.kinds import EdgeKind
from tlloc.units.sets import Units
from tlloc.units.views import describe_source, summarize_set

CURVES = {"circuit": "the circuit's first edges", "attribution": "top edges by EAP-IG", "random": "random edges"}


def format_circuit_check_title(check: CircuitCheck) -> str:
    return f"Test of a circuit of {format_count(len(check.restored.units or ()), 'edge')}"


@summarize.register
def _summarize_circuit_check(check: CircuitCheck) -> Summary:
    def format_estimate(value: object, interval: tuple[object, object], meaning: str, style: str = "z.2f") -> str:
        return f"{value:{style}}  (95% CI {interval[0]:{style}} to {interval[1]:{style}})  {meaning}"

    restored = check.restored
    facts = [
        ("from", describe_source(check)),
        (
            "faithfulness",
            format_estimate(restored.values, restored.interval, "the share of the good-bad gap that it restores alone"),
        ),
        (
            "error",
            format_estimate(
                restored.error, restored.error_interval, "its mean distance from the whole model, over that gap"
            ),
        ),
    ]
    if restored.intact.has_accuracy:
        facts.append(
            ("accuracy", format_estimate(restored.accuracy, restored.accuracy_interval, "of the circuit alone", ".1%"))
        )
    facts += [("note", note) for note in get_patch_notes(restored)]
    warnings = get_leak_warnings(restored)
    if not restored.changes.any():
        warnings.append(
            "Not a circuit: no path of these edges carries a change from embed to the logits. To measure what they "
            'carry in the intact model, use CachedRun.patch with direction="corrupt".'
        )
    table = check.to_frame().pivot(index="edges", columns="set", values="error")[list(check.curves)]
    rows = [[f"{size:,}", *(f"{e:.2f}".replace("nan", "") for e in errors)] for size, *errors in table.itertuples()]
    header = ["error with this many edges", *(CURVES[name] for name in check.curves)]
    return Summary(format_circuit_check_title(check), facts, header, rows, warnings=warnings)


def format_circuit_title(edges: Units) -> str:
    heads = {(node.layer, node.head) for edge in edges for node in (edge.source, edge.target) if node.kind == "head"}
    title = f"A circuit of {format_count(len(edges), 'edge')} through {format_count(len(heads), 'head')}"
    return title + (f" of {edges.model}" if edges.model else "")


@summarize_set.register
def _summarize_circuit(kind: EdgeKind, edges: Units) -> Summary:
    rows = [[str(e), "" if e.score is None else f"{e.score:z.3f}", e.region] for e in edges[: 2 * MAX_DISPLAY_ROWS]]
    return Summary(
        format_circuit_title(edges), [], ["edge", "estimated effect", "main region"], rows, len(edges) - len(rows)
    )
