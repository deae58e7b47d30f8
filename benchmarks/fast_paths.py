"""Disables one fast path at a time, and prints the factor by which a call slows down."""

from functools import partial
from unittest.mock import patch

from cases.inputs import make_pairs
from timing import time_interleaved

import tlloc
from tlloc.engine import execution, trace
from tlloc.engine.edited_batches import map_edited_batches
from tlloc.engine.edits import Edit
from tlloc.engine.fast_paths import kernels, matmul
from tlloc.models import model_adapter
from tlloc.models.model_state import ModelCache


def main(model: str = "gpt2"):
    loaded = tlloc.load_model(model, device="cpu")
    many, few = (make_pairs("short", count, None) for count in (200, 20))
    units = tlloc.localize(loaded, many, "neuron").top(n=20)
    run = tlloc.CachedRun(loaded, many[:64])
    calls = {
        "`localize`, 200 pairs": partial(tlloc.localize, loaded, many),
        "`localize`, 20 pairs": partial(tlloc.localize, loaded, few),
        "`localize`, 2 pairs of 300 tokens": partial(tlloc.localize, loaded, make_pairs("long", 2, loaded.tokenizer)),
        "`attribute`, 20 pairs": partial(tlloc.attribute, loaded, few, "neuron"),
        "an edit on 64 cached pairs": partial(run.ablate, units, controls=0),
        "the same, at one region": partial(run.ablate, units, positions="difference", controls=0),
    }
    large, small, long, gradients, edit, late_edit = calls
    no_onednn = partial(patch.object, matmul, "is_onednn_faster", lambda: False)
    switches = [
        ("Each distinct prefix once", large, patch.object(model_adapter.ModelAdapter, "allows_packing", False)),
        ("The last block only where it is read", large, patch.object(execution, "_MAX_GATHER_FRACTION", 0)),
        ("Fused attention", long, patch.object(model_adapter.ModelAdapter, "has_plain_attention", False)),
        ("Fused norms and GELU", large, patch.object(kernels, "iter_fused_replacements", lambda modules: ())),
        ("Skipping the blocks before an edit", edit, patch.object(Edit, "last_clean_layer", -1)),
        (
            "Skipping the tokens before an edit",
            late_edit,
            patch.object(trace, "map_edited_batches", _map_without_kv_cache),
        ),
    ]
    onednn_switches = [
        ("oneDNN's matrix product", large, no_onednn()),
        ("The same for gradients", gradients, no_onednn()),
        ("Keeping its packed weights", small, patch.object(ModelCache, "get_or_compute", _compute_uncached)),
    ]
    print("| Fast path | Call | Times as long without it |\n|---|---|---|")
    for name, call, switch in switches + onednn_switches * matmul.is_onednn_faster():
        print_row(name, call, calls[call], switch)


def print_row(name, label, call, switch):
    def call_without_fast_path():
        with switch:
            call()

    enabled_seconds, disabled_seconds = time_interleaved(call, call_without_fast_path, repeat_count=6)
    print(f"| {name} | {label} | {disabled_seconds / enabled_seconds:.2f} |", flush=True)


def _map_without_kv_cache(*arguments, cached, **options):
    return map_edited_batches(*arguments, cached=False, **options)


def _compute_uncached(cache, name, key, compute, max_entries=1):
    return compute()
