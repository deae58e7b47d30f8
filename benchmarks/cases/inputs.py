"""Pairs of three kinds, in any number. Each kind is sampled from ten phenomena, so that all sizes are comparable."""

from functools import cache

import numpy as np

import tlloc

TEXTS = ("short", "russian", "long")
LONG_TOKENS = 300

_ENGLISH = """adjunct_island animate_subject_trans determiner_noun_agreement_with_adj_2 ellipsis_n_bar_1 npi_present_2
    passive_2 principle_A_domain_2 superlative_quantifiers_1 tough_vs_raising_2 wh_vs_that_with_gap""".split()
# The phenomena with the longest sentences.
_RUSSIAN = """transitive_verb_passive anaphor_agreement_number anaphor_agreement_gender conj_verb_tense
    change_verb_prefixes_order nominalization_case change_repetition_aspect np_agreement_number
    transitive_verb_object np_agreement_case""".split()


def make_pairs(text, count, tokenizer):
    """Return the first `count` pairs of the kind `text`, in a seeded order."""
    if text == "long":
        return _embed_in_context(_load_shuffled_pairs("blimp", *_ENGLISH)[:count], tokenizer)
    return (
        _load_shuffled_pairs("rublimp", *_RUSSIAN) if text == "russian" else _load_shuffled_pairs("blimp", *_ENGLISH)
    )[:count]


def make_prompts(count, tokenizer):
    """Return `count` prompts of a CausalGym task, with six regions. Paired prompts have equal lengths."""
    pool = tlloc.load_benchmark("causalgym")["agr_refl_num_subj-relc"]
    return pool[[len(tokenizer.encode(good)) == len(tokenizer.encode(bad)) for good, bad in pool]][:count]


@cache
def _load_shuffled_pairs(name, *phenomena):
    benchmark = tlloc.load_benchmark(name)
    pool = [pair for phenomenon in phenomena for pair in benchmark[phenomenon]]
    return tlloc.Pairs(*zip(*(pool[i] for i in np.random.default_rng(0).permutation(len(pool))), strict=True))


def _embed_in_context(pairs, tokenizer):
    """Insert each pair at a random index among fillers, so that its sides share half their tokens on average."""
    rng = np.random.default_rng(0)
    fillers = _load_shuffled_pairs("blimp", *_ENGLISH).good
    lengths = np.array([len(ids) for ids in tokenizer([f" {s}" for s in fillers], add_special_tokens=False).input_ids])
    texts = []
    for pair in pairs:
        filler_indices = rng.integers(len(fillers), size=LONG_TOKENS)
        context = [fillers[i] for i in filler_indices[lengths[filler_indices].cumsum() < LONG_TOKENS - 5]]
        index = rng.integers(len(context) + 1)
        texts.append([" ".join([*context[:index], sentence, *context[index:]]) for sentence in pair])
    return tlloc.Pairs(*zip(*texts, strict=True))
