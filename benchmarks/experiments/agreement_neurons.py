"""Selects 92 gpt2 neurons on half of each BLiMP agreement phenomenon, and zeroes them on the other half."""

import numpy as np

import tlloc

RANKINGS = {
    "Attribution": lambda model, pairs: tlloc.attribute(model, pairs, "neuron"),
    "Net of damage": lambda model, pairs: tlloc.attribute(model, pairs, "neuron", net_of_damage=True),
}


def print_row(name, results):
    print(f"| {name} |", " | ".join(f"{100 * drop:z.1f} | {damage:z.3f}" for drop, damage in results), "|", flush=True)


def main():
    model, blimp = tlloc.load_model("gpt2"), tlloc.load_benchmark("blimp").filter(agreement=True)
    print("| Phenomenon |", " | ".join(f"{name}: drop | damage" for name in RANKINGS), "|\n" + "|---" * 5 + "|")
    results = {}
    for name, pairs in blimp.items():
        train, test = pairs.split()
        run = tlloc.CachedRun(model, test)
        effects = (run.ablate(rank(model, train).top(n=92), controls=0) for rank in RANKINGS.values())
        results[name] = [(effect.drop, effect.damage) for effect in effects]
        print_row(name, results[name])
    for group, names in (*blimp.categories.items(), ("all", blimp)):
        print_row(f"Mean of {group} ({len(names)})", np.mean([results[name] for name in names], axis=0))
