"""Runs the study of gpt2-blimp.toml, or resumes it, and compares it with tests/reference/gpt2-blimp.json."""

import json
import sys
from pathlib import Path

import tlloc

BENCHMARK_DIRECTORY = Path(__file__).parents[1]
REFERENCE = json.loads((BENCHMARK_DIRECTORY.parent / "tests/reference/gpt2-blimp.json").read_bytes())
TOLERANCE = 0.3  # percentage points


def main(directory: str):
    study = tlloc.run_study(BENCHMARK_DIRECTORY / "gpt2-blimp.toml", directory)
    consistency = study["consistency"]
    kinds = study["agreement_overlap"].averages()
    rows = [
        ("consistency", consistency.means["consistency"], REFERENCE["mean_consistency"]),
        ("control", consistency.means["control"], REFERENCE["mean_control_consistency"]),
    ]
    for kind, groups in REFERENCE["agreement_overlap"].items():
        rows += [(f"{kind}, {group}", kinds.loc[kind, group], expected) for group, expected in groups.items()]
    print("| Measure | tlloc | Reference |\n|---|---|---|")
    for measure, actual, expected in rows:
        print(f"| {measure} | {actual:.2f} | {expected:.2f} |")

    table = consistency.averages()
    shared = (table["consistency"] * table["k"] / 100).round()
    differences = [abs(shared[name] - expected) for name, expected in REFERENCE["shared_by_halves"].items()]
    summary = f"equal in {differences.count(0)} of {len(differences)}, off by {max(differences):g} at most"
    print(f"\nUnits shared by the halves: {summary}.")
    sys.exit(
        bool(study.failures)
        or max(differences) > 1
        or any(abs(actual - expected) > TOLERANCE for _, actual, expected in rows)
    )
