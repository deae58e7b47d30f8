"""Runs models. Other packages import only the names below; docs/architecture.md has the table of index spaces.

1. `packing` arranges token sequences in batches, with each shared prefix once, and `attention` masks the sequences of
   such a batch from each other. `runner` iterates over the batches.
2. `execution` runs one batch, with any `edits`, reads and `readout`. Every pass goes through it. Each kind of unit is
   read and written by one class of `bases`.
3. `activations` gathers what is read. `trace` scores `spans` under many edits, which share batches (`edited_batches`)
   and resume from the clean pass. `gradients` estimates edits without applying them. `generation` continues prompts.
"""

lazy from tlloc.engine.activations import (
    Features,
    compute_mean_values,
    get_head_vectors_shape,
    read_attention_patterns,
    read_token_features,
    read_units,
)
lazy from tlloc.engine.autoencoders import check_sae_compatible
lazy from tlloc.engine.bases import (
    Basis,
    CoordinateBasis,
    RedirectedBasis,
    SubspaceBasis,
    group_units_by_basis,
    make_basis,
    make_grid_bases,
    make_subspace_basis,
)
lazy from tlloc.engine.direct_path import compute_direct_logits, decompose_margins
lazy from tlloc.engine.edges.edits import EdgeEdit, EdgeIndex, find_connected_edges, get_table_locations
lazy from tlloc.engine.edges.gradients import iter_edge_scores
lazy from tlloc.engine.edges.nodes import check_has_edges, get_source_locations, scale_head_outputs
lazy from tlloc.engine.edits import UNTOUCHED, Edit, Rows, combine_edits
lazy from tlloc.engine.fast_paths.fast_path_validation import make_validated_adapter
lazy from tlloc.engine.generation import GenerationRequest, generate_tokens
lazy from tlloc.engine.gradients import compute_gradients, iter_first_order_losses
lazy from tlloc.engine.lens import read_top_tokens
lazy from tlloc.engine.persistent import PersistentEdit, apply_persistent_edit
lazy from tlloc.engine.runner import Runner
lazy from tlloc.engine.spans import NextToken, ScoredSpans, Span
lazy from tlloc.engine.trace import Trace, estimate_trace_bytes, stream_scores

__all__ = [
    "UNTOUCHED",
    "Basis",
    "CoordinateBasis",
    "EdgeEdit",
    "EdgeIndex",
    "Edit",
    "Features",
    "GenerationRequest",
    "NextToken",
    "PersistentEdit",
    "RedirectedBasis",
    "Rows",
    "Runner",
    "ScoredSpans",
    "Span",
    "SubspaceBasis",
    "Trace",
    "apply_persistent_edit",
    "check_has_edges",
    "check_sae_compatible",
    "combine_edits",
    "compute_direct_logits",
    "compute_gradients",
    "compute_mean_values",
    "decompose_margins",
    "estimate_trace_bytes",
    "find_connected_edges",
    "generate_tokens",
    "get_head_vectors_shape",
    "get_source_locations",
    "get_table_locations",
    "group_units_by_basis",
    "iter_edge_scores",
    "iter_first_order_losses",
    "make_basis",
    "make_grid_bases",
    "make_subspace_basis",
    "make_validated_adapter",
    "read_attention_patterns",
    "read_token_features",
    "read_top_tokens",
    "read_units",
    "scale_head_outputs",
    "stream_scores",
]
