"""Feeds the tables that the paper's authors released to `tlloc.aggregate`.

Run it to write tlloc/study/published.json again:  python tests/paper_tables.py
"""

import json
import os
from pathlib import Path

import pandas as pd

from tlloc import aggregate

GEMMA = "gemma-3-4b-pt"
# The paper divides by these, though some of Gemma's sets have 691 units.
NOMINAL_K = {
    "gpt2-xl": 768,
    "Llama-3.2-3B": 860,
    "Falcon3-3B-Base": 675,
    "Phi-4-mini-instruct": 983,
    GEMMA: 870,
    "deepseek-llm-7b-base": 1228,
    "Mistral-7B-v0.3": 1310,
}
SLING_AGREEMENT = ["anaphor_gender", "anaphor_number", "classifier_noun_agreement"]
OTHER_BENCHMARKS = {
    "syntaxgym: subject_verb_agreement": ("syntaxgym", "subject_verb_agreement"),
    "syntaxgym: filler_gap": ("syntaxgym", "filler_gap"),
    "linzen: subject_verb_agreement": ("linzen", "subject_verb_agreement"),
    "gulordava: number_agreement": ("gulordava", "subject_verb_agreement"),
}


class PaperTables:
    def __init__(self, data):
        self.directory = Path(data) / "paper-results"
        self.categories = json.loads((self.directory / "categories.json").read_bytes())["categories"]

    def read_overlaps(self, pattern, models=NOMINAL_K):
        return {m: 100 * pd.read_csv(self.directory / pattern.format(m), index_col=0) / NOMINAL_K[m] for m in models}

    def read_shared_percents(self, pattern, column="consistency", models=NOMINAL_K):
        lines = [(m, *line.split()) for m in models for line in self._read_lines(pattern.format(m))]
        # These files state their own percentages, which for Gemma's five folds are of 691.
        rows = [(model, name, float(percent.strip("(%)"))) for model, _, percent, name in lines]
        return pd.DataFrame(rows, columns=["model", "phenomenon", column])

    def compute_consistency(self, directory, folds):
        pattern = f"english/{directory}/cross-validation_blimp%s_{{}}_1.0%%_{folds}-fold.txt"
        return aggregate.consistency(
            self.read_shared_percents(pattern % "").merge(self.read_shared_percents(pattern % "-control", "control"))
        )

    def compute_ablation(self, directory):
        rows = [
            (model, name, *(100 * float(accuracy) for accuracy in accuracies.split("/")))
            for model in NOMINAL_K
            for name, accuracies in (
                line.split(": ") for line in self._read_lines(f"english/{directory}/ablation_blimp_{model}_1.0%.txt")
            )
            if not name.startswith("Average")
        ]
        return aggregate.ablation(pd.DataFrame(rows, columns=["model", "phenomenon", "intact", "ablated", "random"]))

    def compute_english_results(self):
        categories = self.categories["blimp"]
        overlaps = self.read_overlaps("english/cross-overlap/cross-overlap_blimp_blimp_{}_1.0%.csv")
        for word in "nv":
            swapped = self.read_overlaps(
                f"english/cross-overlap/cross-overlap_blimp_blimp-{word}-sub-concat_{{}}_1.0%.csv"
            )
            overlaps = {model: table.join(swapped[model]) for model, table in overlaps.items()}
        consistency = self.compute_consistency("cross-validation", 2)
        zero = self.compute_ablation("ablation")
        mean = self.compute_ablation("mean-ablation")
        return {
            "consistency": consistency,
            "consistency_5_folds": self.compute_consistency("5-fold", 5),
            "zero_ablation": zero,
            "mean_ablation": mean,
            "zero_vs_mean": aggregate.zero_vs_mean(zero, mean),
            "consistency_vs_ablation": aggregate.consistency_vs_ablation(consistency, zero),
            "category_overlap": aggregate.category_overlap(overlaps, categories),
            "agreement_overlap": aggregate.agreement_overlap(overlaps, categories),
            "lexical_control": aggregate.lexical_overlap(overlaps, categories, ["blimp_n_sub", "blimp_v_sub"]),
            "generalization": self._compute_generalization(overlaps),
        }

    def compute_language_results(self, name):
        directory = f"multilingual/{name}/"
        categories = self.categories[name]
        overlaps = self.read_overlaps(directory + f"cross-overlap_{name}_{name}_{{}}_1.0%.csv", [GEMMA])
        english = self.read_overlaps(directory + f"cross-overlap_blimp_{name}_{{}}_1.0%.csv", [GEMMA])[GEMMA].T
        halves = self.read_shared_percents(directory + f"cross-validation_{name}_{{}}_1.0%_2-fold.txt", models=[GEMMA])
        agreement_categories = SLING_AGREEMENT if name == "sling" else None
        return {
            "consistency": aggregate.consistency(halves),
            "category_overlap": aggregate.category_overlap(overlaps, categories),
            "agreement_overlap": aggregate.agreement_overlap(
                overlaps,
                categories,
                agreement=agreement_categories,
                english=({GEMMA: english}, self.categories["blimp"]),
            ),
        }

    def compute_language_overlap(self, sizes=None):
        directory = "multilingual/multiblimp/"
        distances = pd.read_csv(self.directory / directory / "language_pair_distances.csv")
        overlaps = self.read_overlaps(directory + "cross-overlap_multiblimp_SV-#_{}_1.0%.csv", [GEMMA])
        return aggregate.language_overlap(overlaps, distances[distances["syntactic_dist"] != 0], sizes=sizes)

    def compute_published_values(self):
        """Return the published values that a report shows beside the study's results."""
        results = {
            "blimp": self.compute_english_results(),
            "multiblimp": {"languages_all_pairs": self.compute_language_overlap()},
        }
        results |= {name: self.compute_language_results(name) for name in ("rublimp", "sling")}
        return {
            benchmark: {name: _extract_values(result) for name, result in results_by_name.items()}
            for benchmark, results_by_name in results.items()
        }

    def _compute_generalization(self, overlaps):
        comparisons = {}
        pattern = "english/generalization/generalization_blimp_%s_{}_%s.csv"
        for label, (benchmark, category) in OTHER_BENCHMARKS.items():
            across = self.read_overlaps(pattern % (benchmark, category))
            overlaps = {model: table.join(across[model]) for model, table in overlaps.items()}
            comparisons[label] = self.categories["blimp"][category], list(across[GEMMA].columns)
        files = (
            f"english/generalization/cross-validation_{name}_{{}}_1.0%_2-fold.txt" for name in ("linzen", "gulordava")
        )
        return aggregate.generalization(
            overlaps, comparisons, consistency=aggregate.consistency(pd.concat(map(self.read_shared_percents, files)))
        )

    def _read_lines(self, file):
        return (self.directory / file).read_text().strip().splitlines()


def _extract_values(result):
    if hasattr(result, "correlation"):
        return {"mean": {"correlation": round(result.correlation, 3)}}
    items = {"mean": result.means} if result.item == "phenomenon" else result.averages().to_dict("index")
    return {
        item: {c: round(values[c], 5) for c in result.conditions if pd.notna(values[c])}
        for item, values in items.items()
    }


if __name__ == "__main__":
    published = PaperTables(os.environ["TLLOC_DATA"]).compute_published_values()
    (Path(__file__).parents[1] / "tlloc/study/published.json").write_text(json.dumps(published, indent=1) + "\n")
