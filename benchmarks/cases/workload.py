"""A workload (one model on one input), and a case (a function and its baselines on a workload)."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from baselines.floor import FlopCounter
from baselines.hugging_face import HuggingFaceHookAdapter
from baselines.tuned import TunedBaseline, make_scaling_hooks
from cases.inputs import make_pairs, make_prompts
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import tlloc
from tlloc.stimuli.text import get_unrelated_text


@dataclass(frozen=True)
class BenchmarkCase:
    """Implementations of one computation. A baseline returns a result that must match tlloc's, or None.

    Attributes:
        operations: The floor, in floating-point operations; 0 if the case runs no model.
        prepare: Work that is not timed, because a user would have its result already.
        prepare_operations: The operations of that work.
        baseline_fraction: The fraction of the work that the baselines do. Their times are scaled up to the whole.
        compute_floor_seconds: The floor as a function of the FLOP/s, for a case that memory bandwidth also limits.
    """

    tlloc_call: Callable[[], object]
    baselines: dict[str, Callable[[], object]]
    operations: float = 0
    prepare: Callable[[], object] = field(default=lambda: None)
    prepare_operations: float = 0
    baseline_fraction: float = 1
    compute_floor_seconds: Callable[[float], float] | None = None


class BenchmarkModel:
    """A model, loaded for each library when that first needs it.

    Attributes:
        slow: Whether the baselines that take minutes run too.
    """

    def __init__(self, name, device="cpu", dtype=torch.float32, slow=False, ranking=None):
        self.name, self.device, self.dtype, self.slow = name, device, dtype, slow
        self.model = tlloc.load_model(name, device=device, dtype=dtype)
        self.tuned = TunedBaseline(self.model)
        self.flop_counter = FlopCounter(self.model.cfg, self.tuned.masked)
        # From pairs that no case uses. This also pages the weights in.
        self.selection_pairs = tlloc.load_benchmark("sample")["subject_verb_simple"][:40]
        default_ranking = tlloc.localize(self.model, self.selection_pairs, "neuron")
        self.ranking = default_ranking if ranking is None else ranking
        self.tuned.compute_scores(self.tuned.encode(self.selection_pairs.good[:2]))

    @cached_property
    def higher_precision(self):
        """The same model and the same units, in a wider dtype."""
        dtype = torch.float64 if self.dtype == torch.float32 else torch.float32
        return BenchmarkModel(self.name, self.device, dtype, self.slow, self.ranking)

    @cached_property
    def hugging_face(self):
        """The Hugging Face model, with fused attention, and its tokenizer."""
        model_class = AutoModelForMaskedLM if self.tuned.masked else AutoModelForCausalLM
        network = model_class.from_pretrained(self.name, dtype=self.dtype, device_map=self.device)
        return network, AutoTokenizer.from_pretrained(self.name)

    @cached_property
    def scorer(self):
        from minicons.scorer import IncrementalLMScorer, MaskedLMScorer

        network = self.hugging_face[0]
        tokenizer = AutoTokenizer.from_pretrained(self.name)
        tokenizer.batch_encode_plus = tokenizer.__call__  # which minicons uses, and transformers 5 has dropped
        return (MaskedLMScorer if self.tuned.masked else IncrementalLMScorer)(network, self.device, tokenizer=tokenizer)

    @cached_property
    def nnsight_model(self):
        from nnsight import NNsight

        return NNsight(AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype).to(self.device))


class Workload:
    def __init__(self, benchmark_model, text, n_pairs):
        self.benchmark_model, self.text = benchmark_model, text
        self.model = benchmark_model.model
        self.tuned = benchmark_model.tuned
        self.flop_counter = benchmark_model.flop_counter
        self.pairs = make_pairs(text, n_pairs, self.model.tokenizer)
        self.sequences = self.encode_pairs(self.pairs)
        self.units = benchmark_model.ranking.top(n=100)
        # A masked model's damage is measured on every fourth token.
        self.passages = get_unrelated_text(None, "reporting")
        self.stride = 4 if self.tuned.masked else 1

    def copy_with_hugging_face_baseline(self):
        workload = copy(self)
        workload.tuned = TunedBaseline(HuggingFaceHookAdapter(self.benchmark_model.hugging_face[0], self.model))
        return workload

    @cached_property
    def activations(self):
        return tlloc.capture(self.model, self.pairs)

    def copy_activations(self):
        return replace(self.activations)

    @cached_property
    def halves(self):
        """The pairs as two phenomena."""
        return dict(zip(("first", "second"), self.pairs.split(), strict=True))

    @cached_property
    def prompts(self):
        """One prompt with regions for each pair, or None unless the texts are short and the model is causal."""
        return (
            None if self.text != "short" or self.tuned.masked else make_prompts(len(self.pairs), self.model.tokenizer)
        )

    def encode_pairs(self, pairs):
        return self.tuned.encode(pairs.good + pairs.bad)

    def compute_tuned_changes(self, sets, scale=0.0, texts=None, stride=1):
        """Return each set's change in each score. Includes tokenizing, an intact pass, and a pass for each set."""
        sequences = self.tuned.encode(texts or self.pairs.good + self.pairs.bad)
        intact, *edited = (
            self.tuned.compute_scores(sequences, make_unit_hooks(units, scale), stride) for units in ((), *sets)
        )
        return np.array(edited) - intact

    def compute_tuned_damage(self, sets):
        changes = self.compute_tuned_changes(sets, texts=self.passages, stride=self.stride)
        n_scored = sum(len(ids) - 1 - self.tuned.masked for ids in self.tuned.encode(self.passages))
        return -changes.sum(axis=1) / len(range(0, n_scored, self.stride))

    def count_edit_flops(self, sets, sequences=None):
        """The operations of an intact pass and of one for each set."""
        return sum(self.flop_counter.count_score_flops(sequences or self.sequences, units) for units in ((), *sets))

    def count_damage_flops(self, sets):
        return self.count_edit_flops(sets, self.tuned.encode(self.passages)) / self.stride


def make_unit_hooks(units, scale=0.0):
    return make_scaling_hooks([(unit.site, unit.layer, unit.index) for unit in units], scale)


def concatenate_sides(scores):
    return np.concatenate([scores.good, scores.bad])


def get_score_changes(effect):
    return np.array(
        [concatenate_sides(scores) - concatenate_sides(effect.intact) for scores in (effect.ablated, *effect.controls)]
    )
