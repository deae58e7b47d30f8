"""How far bfloat16 moves the difference between a pair's scores: from float32's, and with the rest of its batch."""

import numpy as np
from cases.inputs import make_pairs

import tlloc


def main(model: str = "gpt2", pairs: int = 100, device: str = "cpu"):
    texts = make_pairs("short", pairs, None)
    differences = {}
    for dtype in ("float32", "bfloat16"):
        loaded = tlloc.load_model(model, device=device, dtype=dtype)
        unbatched = np.concatenate([tlloc.score(loaded, texts[n : n + 1]).difference for n in range(pairs)])
        differences[dtype] = tlloc.score(loaded, texts).difference
        print_row(f"{dtype}, alone against in a batch", unbatched, differences[dtype])
    print_row("bfloat16 against float32", differences["bfloat16"], differences["float32"])


def print_row(name, first, second):
    errors = np.abs(first - second)
    flip_count = np.sum((first > 0) != (second > 0))
    print(f"{name}: median {np.median(errors):.2g} nats, largest {errors.max():.2g}; {flip_count} pairs change sides")
