"""CausalGym's tasks. Its files do not name their regions, so the names here are model-labelled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from tlloc.core.errors import check_choice
from tlloc.stimuli.benchmarks.benchmark import Phenomenon
from tlloc.stimuli.benchmarks.files import Files
from tlloc.stimuli.pairs import Pairs, concatenate_pairs
from tlloc.stimuli.readers import read_pairs
from tlloc.stimuli.regions import deduplicate_names

_SPLITS = ("train", "dev", "test")
_CLAUSES = {"subj-relc": "that embedded_verb the attractor", "obj-relc": "that the attractor embedded_verb"}
_MODIFIERS = _CLAUSES | {"pp": "prep the attractor"}
_FILLER, _EMBEDDING = "intro filler the subject verb", "the subject verb"

_REGIONS = {
    "agreement": {
        "agr_gender": "subject verb conjunction",
        **{f"agr_sv_num_{kind}": f"subject {modifier}" for kind, modifier in _MODIFIERS.items()},
        **{f"agr_refl_num_{kind}": f"subject {modifier} verb" for kind, modifier in _MODIFIERS.items()},
    },
    "npi_licensing": {
        f"npi_{item}_{kind}": f"licensor subject {clause} auxiliary{verb}"
        for item, verb in (("any", " verb"), ("ever", ""))
        for kind, clause in _CLAUSES.items()
    },
    "garden_path": {
        f"garden_{kind}{suffix}": regions + modifier
        for kind, regions in {
            "mvrr": "subject relativizer verb phrase",
            "npz_obj": "subordinator the subject verb comma the noun",
            "npz_v-trans": "subordinator the subject verb the noun",
        }.items()
        for suffix, modifier in (("", ""), ("_mod", " modifier"))
    },
    "gross_syntactic_state": {
        "gss_subord": "subordinator the subject predicate",
        "gss_subord_subj-relc": "subordinator the subject who embedded_verb noun verb the object that clause",
        "gss_subord_obj-relc": "subordinator the subject who the noun embedded_verb verb the object that the noun "
        "clause",
        "gss_subord_pp": "subordinator the subject modifier verb the object modifier",
    },
    "long_distance": {
        "cleft": "subject verb copula",
        "cleft_mod": "subject verb modifier copula",
        "filler_gap_embed_3": f"{_FILLER} {_EMBEDDING} {_EMBEDDING} subject verb",
        "filler_gap_embed_4": f"{_FILLER} {_EMBEDDING} {_EMBEDDING} {_EMBEDDING} subject verb",
        "filler_gap_hierarchy": "subject verb filler the subject verb",
        "filler_gap_obj": _FILLER,
        "filler_gap_pp": f"{_FILLER} the object prep",
        "filler_gap_subj": f"{_FILLER} the object prep",
    },
}


def iter_causalgym_phenomena(
    files: Files, categories: Mapping[str, Sequence[str]], *, split: str | None = None
) -> Iterator[Phenomenon]:
    """Yield the tasks of `split`, or of all splits with a metadata column `split`. The good prompt is `base`."""
    if split is not None:
        check_choice("CausalGym split", split, _SPLITS)
    splits = [name for name in _SPLITS if split in (None, name) and f"{name}.json" in files.list()]
    read_split = cache(lambda name: read_pairs(files.open(f"{name}.json")))

    def read_task(name: str, regions: str) -> Pairs:
        pairs_by_split = {split: read_split(split).where(task=name) for split in splits}
        pairs = concatenate_pairs(list(pairs_by_split.values()))
        region_names = ["", *deduplicate_names(regions.split())]
        type_columns = {
            key: tuple(v for part in pairs_by_split.values() for v in part.metadata[key])
            for key in ("base_type", "src_type")
        }
        layouts = pairs.layouts or ()
        if all(len(layout) == len(region_names) for layout in layouts):
            layouts = tuple(tuple(zip(region_names, (end for _, end in layout), strict=True)) for layout in layouts)
        return replace(
            pairs,
            answers=tuple(answer_pair for part in pairs_by_split.values() for answer_pair in part.answers or ()),
            metadata=type_columns | {"split": tuple(split for split, part in pairs_by_split.items() for _ in part)},
            layouts=layouts,
        )

    for category, tasks in _REGIONS.items() if splits else ():
        yield from (Phenomenon(name, category, partial(read_task, name, regions)) for name, regions in tasks.items())
