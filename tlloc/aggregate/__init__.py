"""Analyses over phenomena, languages and models. They take results or plain tables, and need no model.

Where a function takes overlaps or sets of units, give one model's, or a dict of them by model.
"""

from tlloc.aggregate.categories import agreement_overlap, category_overlap, generalization, lexical_overlap
from tlloc.aggregate.languages import language_overlap
from tlloc.aggregate.measures import overlap_matrix, overlap_measures, stimulus_similarity
from tlloc.aggregate.phenomena import ablation, compare_settings, consistency, consistency_vs_ablation, zero_vs_mean
from tlloc.aggregate.survival import consistency_survival, overlap_survival
from tlloc.aggregate.training import training
from tlloc.aggregate.units import depth_profile, shared_units, site_shares
from tlloc.stimuli.languages import language_similarity

__all__ = [
    "ablation",
    "agreement_overlap",
    "category_overlap",
    "compare_settings",
    "consistency",
    "consistency_survival",
    "consistency_vs_ablation",
    "depth_profile",
    "generalization",
    "language_overlap",
    "language_similarity",
    "lexical_overlap",
    "overlap_matrix",
    "overlap_measures",
    "overlap_survival",
    "shared_units",
    "site_shares",
    "stimulus_similarity",
    "training",
    "zero_vs_mean",
]
