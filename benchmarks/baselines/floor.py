"""A lower bound on a pass's duration: its matrix products on the distinct prefixes, at the best measured rate."""

import torch
from timing import time_call
from torch.nn import functional as F

from tlloc.engine.fast_paths.matmul import apply_onednn_linear, pack_weight


def count_distinct_prefixes(sequences):
    tree = {}
    count = 0
    for ids in sequences:
        node = tree
        for token in ids:
            count += token not in node
            node = node.setdefault(token, {})
    return count


class FlopCounter:
    """Counts floating-point operations, from a TransformerLens configuration."""

    def __init__(self, cfg, masked=False):
        heads = cfg.n_heads + (cfg.n_key_value_heads or cfg.n_heads)
        self._block = 2 * cfg.d_model * (2 * heads * cfg.d_head + (3 if cfg.gated_mlp else 2) * cfg.d_mlp)
        self._unembedding = 2 * cfg.d_model * cfg.d_vocab
        self._n_layers = cfg.n_layers
        self._masked = masked

    def count_read_flops(self, sequences, n_layers=None):
        n_tokens = sum(map(len, sequences)) if self._masked else count_distinct_prefixes(sequences)
        return n_tokens * self._block * (self._n_layers if n_layers is None else n_layers)

    def count_score_flops(self, sequences, units=()):
        """Count the operations of scoring `sequences`. If `units` are edited, only the layers after the first count."""
        # A neuron is followed by a third of its own block, and a residual unit by none of it.
        n_layers = max((self._n_layers - 1 - u.layer + (u.site == "neuron") / 3 for u in units), default=self._n_layers)
        if self._masked:  # a pass for each token but the two special ones
            return sum((len(s) - 2) * (len(s) * n_layers * self._block + self._unembedding) for s in sequences)
        return count_distinct_prefixes(s[:-1] for s in sequences) * (n_layers * self._block + self._unembedding)


def measure_peak_flops(device="cpu", dtype=torch.float32):
    """Return the peak FLOP/s. On the CPU, it is the faster of PyTorch's default and oneDNN, on small models' shapes."""
    shapes = [(rows, *shape) for rows in (512, 1024, 2048, 4096) for shape in ((768, 768), (768, 3072), (3072, 768))]
    rates = []
    for rows, n_in, n_out in shapes if device == "cpu" else [(8192,) * 3]:
        x, weight = (torch.randn(size, n_in, device=device, dtype=dtype) for size in (rows, n_out))
        implementations = [(F.linear, weight), (torch.mm, weight.T.contiguous())]
        if x.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.enabled:
            implementations.append((apply_onednn_linear, pack_weight(weight)))
        rates += [
            2 * rows * n_in * n_out / time_call(_multiply_and_synchronize, product, x, operand)[0]
            for product, operand in implementations * 4
        ]
    return max(rates)


def measure_read_bandwidth(byte_count, device="cpu"):
    """Return the peak bytes per second of reading a buffer of `byte_count` bytes, by a sum or by a matrix product."""
    weight = torch.ones(-(-byte_count // 4096), 1024, device=device)
    reads = (lambda: weight.sum().item(), lambda: F.linear(weight[:1], weight)[0, 0].item())
    return weight.nbytes / min(time_call(read)[0] for read in reads * 5)


def _multiply_and_synchronize(product, x, weight):
    return product(x, weight)[0, 0].item()
