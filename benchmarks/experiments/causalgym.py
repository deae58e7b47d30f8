"""CausalGym's 29 tasks on pythia-70m: each method's overall score and selectivity, fitted on `train`.

The overall score is the gain in log odds at each layer's best region, averaged over layers. Make any choice on `dev`.
"""

import numpy as np

import tlloc

METHODS = ("mean_difference", "probe", "das")


def compute_overall_score(gains):
    return gains.mean(axis=-1).max(axis=1).mean()


def main(split: str = "dev", task: list[str] | None = None):
    model, gym = tlloc.load_model("EleutherAI/pythia-70m"), tlloc.load_benchmark("causalgym")

    print("| Task | Accuracy | Whole vector | Mean difference | Probe | DAS |\n" + "|---" * 6 + "|")
    rows = []
    for name in task or gym:
        train, run = gym[name].where(split="train"), tlloc.CachedRun(model, gym[name].where(split=split))
        scores = []
        for method in METHODS:
            result = run.patch(tlloc.find_directions(model, train, method=method, label="base_type"))
            controls = result.control_changes
            scores += [
                compute_overall_score(result.changes),
                compute_overall_score(result.changes - controls["arbitrary answers"]),
            ]
        rows.append([result.intact.accuracy, compute_overall_score(controls["whole vector"]), *scores])
        print_row(f"`{name}`", *rows[-1])
    print_row("**Mean**", *np.mean(rows, axis=0))


def print_row(name, accuracy, whole, *scores):
    cells = " | ".join(f"{score:z.2f} ({selective:z.2f})" for score, selective in np.reshape(scores, (-1, 2)))
    print(f"| {name} | {accuracy:.2f} | {whole:.2f} | {cells} |", flush=True)
