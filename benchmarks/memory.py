"""The time to start, how time and memory grow with the pairs, and the peak with a large model.

Each figure is measured in a separate process, which runs this file with the name of a function.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

from timing import get_peak_megabytes, run_python, time_call

TEXTS = [f"The keys to door {index} {verb} here." for verb in ("are", "is") for index in range(20)]
LIBRARIES = ("tlloc", "baselines.tuned")


def main(model: str = "EleutherAI/pythia-70m"):
    for module_name in LIBRARIES:
        figures = run_step("measure_startup", module_name, model)
        print(
            "{}: {:.2f} s to import, {:.2f} s to load, {:.2f} s for a first call and {:.2f} s for a second".format(
                module_name, *figures
            )
        )
    for function in ("localize", "score", "ablate", "attribute"):
        (seconds, megabytes), (large_seconds, large_megabytes) = (
            run_step("measure_growth", model, function, count) for count in ("1000", "10000")
        )
        print(
            f"{function}: 10,000 pairs take {large_seconds / seconds:.1f} times as long as 1,000, "
            f"and {large_megabytes - megabytes:+,.0f} MB on {megabytes:,.0f}"
        )
    with tempfile.TemporaryDirectory() as directory:
        weights, tlloc_peak, baseline_peak = (
            run_step("save_large_model", directory),
            *(run_step("measure_peak", module_name, directory) for module_name in LIBRARIES),
        )
    print(
        f"With {weights:,.0f} MB of weights, the peak is {tlloc_peak:,.0f} MB in tlloc and "
        f"{baseline_peak:,.0f} MB in the baseline"
    )


def run_step(*arguments):
    return json.loads(run_python(__file__, *arguments))


def measure_growth(name, function, count):
    from cases.inputs import make_pairs

    import tlloc

    model = tlloc.load_model(name, device="cpu")
    pairs = make_pairs("short", int(count), None)
    units = tlloc.localize(model, pairs[:4], "neuron").top(n=100)
    options = {"score": {}, "ablate": {"units": units, "controls": 0}}.get(function, {"site": "neuron"})
    return time_call(lambda: getattr(tlloc, function)(model, pairs, **options))[0], get_peak_megabytes()


def measure_startup(module_name, name):
    import_seconds, library = time_call(importlib.import_module, module_name)
    assert module_name != "tlloc" or not {"torch", "transformers", "transformer_lens"} & set(sys.modules)
    load_seconds, model = time_call(_load_model, library, name)
    return [import_seconds, load_seconds, *(time_call(_localize, library, model)[0] for _ in range(2))]


def save_large_model(directory):
    """Save random weights in the shape of GPT-2 large, and return their size in MB."""
    import random_models
    from transformers import GPT2Config

    random_models.save_random_model(GPT2Config(n_embd=1280, n_layer=36, n_head=20), directory)
    return sum(file.stat().st_size for file in Path(directory).glob("*.safetensors")) / 2**20


def measure_peak(module_name, directory):
    """Return the peak memory of localizing, scoring under an edit, and attributing."""
    model = _load_model(library := importlib.import_module(module_name), directory)
    _localize(library, model)
    if module_name == "tlloc":
        pairs = library.Pairs(TEXTS[:20], TEXTS[20:])
        library.CachedRun(model, pairs).ablate("L20.N0", controls=0)
        library.attribute(model, pairs, "neuron")
    else:
        tuned = library.TunedBaseline(model)
        tuned.compute_scores(tuned.encode(TEXTS), library.make_scaling_hooks([("neuron", 20, 0)]))
        tuned.compute_attribution(tuned.encode(TEXTS))
    return get_peak_megabytes()


def _load_model(library, name):
    return library.load_model(name, device="cpu") if library.__name__ == "tlloc" else library.load_bridge(name)


def _localize(library, model):
    if library.__name__ == "tlloc":
        return library.localize(model, library.Pairs(TEXTS[:20], TEXTS[20:]))
    tuned = library.TunedBaseline(model)
    return library.compute_welch_t(tuned.pool_activations(tuned.encode(TEXTS)))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
