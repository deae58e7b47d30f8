"""The built-in benchmark. Its patterns and word lists were written by a language model for tlloc."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tlloc.stimuli.benchmarks.benchmark import PROMPTS, Phenomenon
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.templates import Entry, Template

PAIRS_PER_PHENOMENON = 400


def _parse_words(words: str) -> list[Entry]:
    return [word.strip() for word in words.split(",")]


def _parse_inflections(forms: str, words: str) -> list[Entry]:
    return [dict(zip(forms.split("/"), word.strip().split("/"), strict=True)) for word in words.split(",")]


def _inflect_regular_nouns(nouns: str) -> list[Entry]:
    return [{"sg": noun, "pl": f"{noun}s"} for noun in nouns.split()]


# No collective nouns and no nouns that double as mass nouns, with which either number can be right.
WORDS: dict[str, list[Entry]] = {
    "person": _inflect_regular_nouns(
        "teacher doctor farmer pilot lawyer student dancer painter singer driver baker nurse author "
        "soldier manager neighbor tourist senator waiter artist customer engineer athlete scientist"
    ),
    "thing": _inflect_regular_nouns(
        "book chair lamp bicycle jacket basket ladder bottle camera pillow ticket candle table "
        "blanket wallet helmet mirror bucket guitar umbrella"
    ),
    "place": _inflect_regular_nouns("window door gate bridge tower fountain tent truck statue cabin tree barn"),
    "woman": _parse_words(
        "Mary, Susan, Laura, Emma, Alice, Sarah, Helen, Julia, Anna, Rachel, Nancy, Diana, Karen, Lisa"
    ),
    "man": _parse_words(
        "John, David, Peter, Robert, Thomas, Henry, George, Paul, Mark, James, Steven, Brian, Kevin, Frank"
    ),
    "near": _parse_words("near, behind, beside, by"),
    "mood": _parse_words("tired, happy, nervous, busy, hungry, late, angry, calm, famous, polite, worried, ready"),
    "look": _parse_words("old, new, small, heavy, cheap, red, blue, dirty, expensive, large, ugly, green"),
    "when": _parse_words("yesterday, today, again, last week, this morning, on Monday, last night, on Friday"),
    "often": _parse_words("often, every day, a lot, at night, on Sundays, all the time"),
    "be": _parse_inflections("sg/pl", "is/are, was/were, seems/seem, looks/look"),
    "act": _parse_inflections(
        "sg/pl",
        "laughs/laugh, smiles/smile, sings/sing, complains/complain, swims/swim, travels/travel, "
        "argues/argue, cries/cry, prays/pray, shouts/shout, writes/write, speaks/speak",
    ),
    "met": _parse_words("admired, thanked, visited, helped, called, followed, greeted, hired, met, trusted"),
    "hurt": _parse_words(
        "hurt, blamed, introduced, defended, praised, embarrassed, injured, described, criticized, "
        "surprised, protected, disguised"
    ),
    "handle": _parse_inflections(
        "past/base",
        "bought/buy, sold/sell, found/find, cleaned/clean, borrowed/borrow, carried/carry, "
        "repaired/repair, dropped/drop, noticed/notice, lost/lose",
    ),
    "this": _parse_inflections("sg/pl", "this/these, that/those"),
    "take": _parse_inflections(
        "past/participle",
        "took/taken, stole/stolen, broke/broken, chose/chosen, hid/hidden, threw/thrown, saw/seen, "
        "wore/worn, drew/drawn, shook/shaken",
    ),
    "ruined": _parse_words("ruined, destroyed, damaged, replaced, brought, found, bought, repaired, mentioned, wanted"),
    "arrived": _parse_words("arrived, slept, laughed, fainted, sneezed, smiled, fell, hesitated, coughed, complained"),
    "left": _parse_words("complained, arrived late, traveled abroad, apologized, resigned, lied, cheated, won, failed"),
    "knew": _parse_words("knew, remembered, forgot, discovered, learned, revealed"),
    "pronoun": _parse_inflections("subject/object", "he/him, she/her, they/them, we/us"),
    "outing": _parse_words("store, park, station, market, office, beach, library, garden, school, museum"),
    "gift": _parse_words("book, drink, ring, ticket, letter, key, flower, ball, map, snack"),
}
WORDS["name"] = WORDS["woman"] + WORDS["man"]
# A slot names its region, so prompts use the lists under the names of their roles.
_ROLES = {"subject": "person", "attractor": "place", "prep": "near", "verb": "hurt", "determiner": "this"}
WORDS |= {role: WORDS[words] for role, words in (_ROLES | {"adjective": "look"}).items()}
WORDS["adverb"] = _parse_words("often, never, always, also, probably, certainly, rarely, usually, surely, sometimes")
WORDS["stem"] = _parse_inflections(
    "base/participle",
    "take/taken, steal/stolen, break/broken, choose/chosen, hide/hidden, throw/thrown, see/seen, wear/worn, "
    "draw/drawn, shake/shaken",
)


def _expand_number(pattern: str) -> list[str]:
    """Expand `pattern` with `.A`/`.B` as singular/plural and the reverse, so that no form is always the good one."""
    return [pattern.replace(".A}", f".{a}}}").replace(".B}", f".{b}}}") for a, b in (("sg", "pl"), ("pl", "sg"))]


PATTERNS: dict[str, dict[str, list[str]]] = {
    "subject_verb_agreement": {
        "subject_verb_simple": [
            *_expand_number("The {person.A} [{be.A}|{be.B}] {mood}."),
            *_expand_number("The {person.A} [{act.A}|{act.B}] {often}."),
        ],
        "subject_verb_across_phrase": [
            *_expand_number("The {person.A} {near} the {place.B} [{be.A}|{be.B}] {mood}."),
            *_expand_number("The {thing.A} {near} the {place.B} [{be.A}|{be.B}] {look}."),
        ],
        "subject_verb_across_clause": [
            *_expand_number("The {person.A} who {met} the {person2.B} [{be.A}|{be.B}] {mood}."),
            *_expand_number("The {thing.A} that the {person.B} {handle.past} [{be.A}|{be.B}] {look}."),
        ],
    },
    "anaphor_agreement": {
        # A singular subject with "themselves" is acceptable to many, so the bad subject is plural.
        "anaphor_number": [
            "The {person.pl} {hurt} [themselves|himself] {when}.",
            "The [{person.sg}|{person.pl}] {hurt} himself {when}.",
            "The {person.pl} {hurt} [themselves|herself] {when}.",
            "The [{person.sg}|{person.pl}] {hurt} herself {when}.",
        ],
        "anaphor_gender": ["{woman} {hurt} [herself|himself] {when}.", "{man} {hurt} [himself|herself] {when}."],
    },
    "determiner_noun_agreement": {
        "determiner_noun_simple": _expand_number("{name} {handle.past} {this.A} [{thing.A}|{thing.B}]."),
        "determiner_noun_with_adjective": _expand_number("{name} {handle.past} {this.A} {look} [{thing.A}|{thing.B}]."),
    },
    "npi_licensing": {
        "negative_polarity": [
            "[No|The] {person.sg} has ever {left}.",
            "[Few|Many] {person.pl} have ever {left}.",
            "{name} [never|already] {handle.past} any {thing.pl}.",
        ]
    },
    "filler_gap": {
        "filler_gap": [
            "{name} {knew} [what|that] the {person.sg} had {ruined}.",
            "{name} {knew} [that|what] the {person.sg} had {ruined} the {thing.sg}.",
        ]
    },
    "irregular_forms": {
        "irregular_participle": [
            "The {person.sg} [{take.past}|{take.participle}] the {thing.sg}.",
            "The {person.sg} has [{take.participle}|{take.past}] the {thing.sg}.",
        ]
    },
    "argument_structure": {"transitivity": ["{name} [{met}|{arrived}] the {person.sg}."]},
    "case": {
        "pronoun_case": [
            "{name} {knew} that [{pronoun.subject}|{pronoun.object}] {arrived}.",
            "The {person.sg} {met} [{pronoun.object}|{pronoun.subject}] {when}.",
        ]
    },
    # Both sentences are grammatical: these show what a changed word does by itself.
    "lexical_control": {
        "noun_swap": [
            "{name} {handle.past} the [{thing.sg}|{thing2.sg}].",
            "The [{person.sg}|{person2.sg}] {be.sg} {mood}.",
        ],
        "verb_swap": [
            "{name} [{handle.past}|{handle2.past}] the {thing.sg}.",
            "The {person.sg} [{act.sg}|{act2.sg}] {often}.",
        ],
    },
    # After Wang et al. (2022). The bad prompt repeats the other name, which reverses the answer.
    "indirect_object": {
        "indirect_object": [
            "When {name} and {name2} went to the {outing}, [{name2}|{name}] gave a {gift} to -> [{name}|{name2}]",
            "When {name2} and {name} went to the {outing}, [{name2}|{name}] gave a {gift} to -> [{name}|{name2}]",
        ]
    },
    # Each prompt differs from its partner in one early word, which decides between the two answers.
    PROMPTS: {
        "subject_verb_prompts": [
            pattern
            for attractor in ("sg", "pl")
            for pattern in _expand_number(
                f"The [{{subject.A}}|{{subject.B}}] {{prep}} the {{attractor.{attractor}}} -> [{{be.A}}|{{be.B}}]"
            )
        ],
        "anaphor_prompts": [
            f"The [{{subject.{good}}}|{{subject.{bad}}}] {{prep}} the {{attractor.{attractor}}} {{verb}} -> {answers}"
            for attractor in ("sg", "pl")
            for good, bad, answers in (("sg", "pl", "[himself|themselves]"), ("pl", "sg", "[themselves|himself]"))
        ],
        "determiner_noun_prompts": _expand_number(
            "{name} {handle.past} [{determiner.A}|{determiner.B}] {adjective} -> [{thing.A}|{thing.B}]"
        ),
        "negative_polarity_prompts": [
            "[No|The] {subject.sg} {prep} the {attractor.sg} has -> [ever|never]",
            "[The|No] {subject.sg} {prep} the {attractor.sg} has -> [never|ever]",
        ],
        "filler_gap_prompts": [
            "{name} {knew} [what|that] the {subject.sg} had {ruined} ->[.| the]",
            "{name} {knew} [that|what] the {subject.sg} had {ruined} ->[ the|.]",
        ],
        "verb_form_prompts": [
            "The {subject.sg} [has|will] {adverb} -> [{stem.participle}|{stem.base}]",
            "The {subject.sg} [will|has] {adverb} -> [{stem.base}|{stem.participle}]",
        ],
    },
}


def iter_sample_phenomena() -> Iterator[Phenomenon]:
    for category, patterns_by_name in PATTERNS.items():
        for name, patterns in patterns_by_name.items():
            yield Phenomenon(name, category, partial(_generate_pairs, patterns))


def _generate_pairs(patterns: list[str]) -> Pairs:
    pairs = Template(patterns, WORDS).generate(PAIRS_PER_PHENOMENON)
    matches = [re.search(r"\{(?:subject|determiner|person|thing|this)\.(sg|pl)", pattern) for pattern in patterns]
    numbers = [{"sg": "singular", "pl": "plural"}[match[1]] for match in matches if match]
    if len(numbers) == len(patterns) and numbers.count("plural") == numbers.count("singular"):
        column = tuple(numbers[pattern] for pattern in pairs.metadata["pattern"])
        return replace(pairs, metadata={**pairs.metadata, "number": column})
    return pairs
