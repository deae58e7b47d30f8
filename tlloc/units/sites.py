"""The hook sites of a block at which units are read and edited."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tlloc.core.errors import InputError, check_choice

# Skipping and fusing modules; packing sentences into a prefix tree; and torch's fused attention over that tree.
FAST_PATHS = SKIPPING, PACKING, FUSED_ATTENTION = "skipping", "packing", "fused attention"


@dataclass(frozen=True)
class Site:
    """A hook point of every block.

    Attributes:
        letter: Its letter in a unit's name, as the N of L5.N1234.
        hook: Its TransformerLens name within a block.
        width: The attribute of `ModelInfo` that counts its units.
        axes: The axes of its activations after the batch axis.
        excluded_fast_paths: The fast paths under which its hook would not fire, or would see another shape.
    """

    letter: str
    hook: str
    width: Literal["d_model", "d_mlp", "n_heads", "n_features"]
    description: str
    axes: tuple[str, ...] = ("position", "unit")
    excluded_fast_paths: tuple[str, ...] = ()

    def get_hook_name(self, masked: bool) -> str:
        # In BERT, the usual name is that of the residual stream after attention.
        return "attn.o.hook_out" if masked and self.hook == "hook_attn_out" else self.hook


# In the order in which a block computes them.
SITES = {
    "head": Site("H", "attn.hook_z", "n_heads", "attention heads", ("position", "head", "d_head")),
    "attn_out": Site("A", "hook_attn_out", "d_model", "attention outputs"),
    "neuron": Site("N", "mlp.hook_post", "d_mlp", "MLP neurons"),
    "mlp_out": Site("M", "hook_mlp_out", "d_model", "MLP outputs"),
    "resid": Site("R", "hook_resid_post", "d_model", "residual units"),
}

# These also have hook points, but hold no units. The first block's input is the embedding.
HOOK_SITES = SITES | {
    "embed": Site("", "hook_resid_pre", "d_model", "embeddings"),
    "pattern": Site(
        "", "attn.hook_pattern", "n_heads", "attention patterns", ("head", "query", "key"), (PACKING, FUSED_ATTENTION)
    ),
}

# Kinds of unit that have no hook site.
EDGE, DIRECTION, FEATURE = "edge", "direction", "feature"
# Those whose units have a layer and an index.
INDEXED_SITES = SITES | {FEATURE: Site("F", "", "n_features", "sparse features")}


def normalize_sites(site: str | Iterable[str]) -> tuple[str, ...]:
    """Validate `site`, one name or several, and return the distinct names in the order of `SITES`."""
    names = list(site) if isinstance(site, Iterable) and not isinstance(site, str) else [site]
    if not names:
        raise InputError(f"No site was given. Choose from: {', '.join(SITES)}.")
    if EDGE in names:
        raise InputError(
            "Edges have no activation to read, and go with no other site. Rank them with "
            "tlloc.attribute(model, prompts, site='edge'), and test them with CachedRun.patch."
        )
    for name in names:
        check_choice("site", name, SITES)
    return tuple(name for name in SITES if name in names)


def describe_site(site: str) -> str:
    return INDEXED_SITES[site].description if site in INDEXED_SITES else f"{site}s"
