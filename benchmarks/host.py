"""Times 1,000 pairs on a model of Mistral-7B's depth but of width 8, in a GPU's batches of 8,192 tokens.

The remaining time is host work and kernel launches, which is about a lower bound for a GPU.
"""

import tempfile
from functools import partial
from unittest.mock import patch

import random_models
from timing import time_interleaved
from transformers import MistralConfig

import tlloc
from tlloc.engine import runner
from tlloc.engine.fast_paths import matmul

NARROW_CONFIG = MistralConfig(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1)


def main():
    pairs = tlloc.load_benchmark("blimp")["causative"]
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(runner, "get_batch_token_budget", lambda adapter: 8192),
        patch.object(matmul, "is_onednn_faster", lambda: False),  # as on a GPU
    ):
        model = tlloc.load_model(
            random_models.save_random_model(NARROW_CONFIG, directory, random_models.train_small_tokenizer(pairs)),
            device="cpu",
        )
        units = tlloc.localize(model, pairs).top(n=4)
        print("| Function | Seconds |\n|---|---|")
        for name, arguments in {
            "localize": (),
            "capture": (),
            "score": (),
            "ablate": (units,),
            "attribute": (),
        }.items():
            (seconds,) = time_interleaved(partial(getattr(tlloc, name), model, pairs, *arguments))
            print(f"| {name} | {seconds:.3f} |", flush=True)
