"""A study's tasks. They are plain values, so any process can run them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tlloc.core.protocol import POOLINGS, resolve_protocol
from tlloc.stimuli.answers import classify_ending, get_answer_members, respace_answer
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.text_types import Chat
from tlloc.stimuli.words import canonicalize_text

# When a change to tlloc alters the values of some parts, increment their version in `Task._version`.
_EDITING_STEPS = ("ablation", "dose", "specificity")


@dataclass(frozen=True)
class ModelSpec:
    """A model as a study loads it.

    Attributes:
        commit: The commit that `revision` resolves to; for a directory, a digest of its files.
        version: The version of tlloc's loading and tokenization of this model, which is hashed into keys.
        is_gated: Whether its MLPs are known to be gated without loading it. If not, neurons' contrasts are version 3.
        untrained_seed: The seed of the weights, if this is the model's untrained control.
    """

    label: str
    name: str
    revision: str | None
    commit: str
    version: int
    is_gated: bool
    dtype: str
    pooling: str | None
    device: str | None
    n_devices: int
    untrained_seed: int | None = None


@dataclass(frozen=True)
class Method:
    protocol: str
    site: str
    statistic: str
    seed: int


@dataclass(frozen=True)
class Part:
    """One stored result.

    Attributes:
        name: The name under which the analyses look it up.
        step: Selects the method that `TaskRunner.compute_part` calls with `options`. Both are hashed into the key.
        passes: Roughly how many passes over the task's pairs it takes, beyond the shared capture.
    """

    name: str
    step: str
    options: Mapping[str, Any]
    passes: float = 0


@dataclass(frozen=True)
class Task:
    """Parts that share a model and its capture of some stimuli: one phenomenon or, for specificity, several."""

    spec: ModelSpec
    method: Method
    benchmark: str
    phenomenon: str
    stimuli: Mapping[str, Pairs]
    parts: tuple[Part, ...]

    def compute_key(self, part: Part) -> str:
        """Return a digest of all inputs that affect `part`."""
        spec = self.spec
        stimuli = [pairs.digest for pairs in self.stimuli.values()]
        model = [spec.commit, spec.dtype, spec.pooling, spec.untrained_seed]
        if spec.pooling not in (None, *POOLINGS):
            stimuli += [repr(pairs.layouts) for pairs in self.stimuli.values()]
        contents = [self._version(part), model, vars(self.method), stimuli, part.step, part.options]
        return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:32]

    def _version(self, part: Part) -> int:
        """Version 2 spares BOS, counts repeats once, splits chained pairs, and controls unpaired sentences.

        Version 3 contrasts the positive part of an ungated MLP's neurons. Version 4 adds no special token to a chat,
        and joins an answer to each side by that side's ending.
        """
        if self._has_chats_or_respaced_answers:
            return 4
        if self._may_contrast_positive_part(part):
            return 3
        is_paired = all(pairs.paired for pairs in self.stimuli.values())
        changed = (
            part.step in _EDITING_STEPS or self._has_duplicate_sentences or (part.step == "confound" and not is_paired)
        )
        return max(2 if changed else 1, self.spec.version)

    def _may_contrast_positive_part(self, part: Part) -> bool:
        contrasts_site = part.step not in ("accuracy", "sublayers") and part.options.get("method") != "attribution"
        uses_positive_part = resolve_protocol(self.method.protocol).ungated_neurons == "positive_part"
        return contrasts_site and uses_positive_part and self.method.site == "neuron" and not self.spec.is_gated

    @cached_property
    def _has_chats_or_respaced_answers(self) -> bool:
        return any(
            Chat in set(map(type, pairs.good + pairs.bad)) or _has_respaced_answers(pairs)
            for pairs in self.stimuli.values()
        )

    @cached_property
    def _has_duplicate_sentences(self) -> bool:
        texts = [canonicalize_text(text) for pairs in self.stimuli.values() for text in pairs.good + pairs.bad]
        return len(set(texts)) < len(texts)

    @property
    def cost(self) -> float:
        """Estimate the work, in characters sent through the model, for the progress bar."""
        characters = sum(len(text) for pairs in self.stimuli.values() for text in pairs.good + pairs.bad)
        return characters * (1 + sum(part.passes for part in self.parts))


def _has_respaced_answers(pairs: Pairs) -> bool:
    """Whether some prompt loses a trailing space, or takes an answer with other spacing than the stored one."""
    if pairs.answers is None or pairs.exact_answers:
        return False
    for (good, bad), (right, wrong) in zip(pairs, pairs.answers, strict=True):
        endings = classify_ending(good), classify_ending(bad)
        words = (member for member in get_answer_members(right) + get_answer_members(wrong) if isinstance(member, str))
        if "space" in endings or any(respace_answer(word, *endings) != word for word in words):
            return True
    return False
