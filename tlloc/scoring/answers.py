"""Joins each prompt and its answers, on the final text that the model sees."""

from tlloc.core.errors import InputError, format_excerpt, format_option
from tlloc.core.sequences import Tokens
from tlloc.models.tokenizer import Tokenizer
from tlloc.scoring.texts import TokenizedTexts
from tlloc.stimuli.answers import (
    Answer,
    Ending,
    Member,
    classify_ending,
    get_answer_members,
    needs_space,
    respace_answer,
)
from tlloc.stimuli.text_types import TokenIds

# The right answer to one prompt and any wrong one, each as the members of a set.
JoinedAnswers = tuple[tuple[Member, ...], ...]


def join_answers(texts: TokenizedTexts) -> tuple[list[JoinedAnswers], list[int]]:
    """Determine the answers to append to each of `texts.rendered`. Every metric scores them in this form.

    Returns:
        The distinct answers, each with the space that it needs after its text, and each text's index among them.
    """
    tokenizer = texts.context.tokenizer
    answers = texts.source.answer_groups
    if texts.source.exact_answers:
        endings: list[Ending] = ["open"] * len(answers)
        stored_endings = endings
    else:
        endings = list(map(tokenizer.classify_prompt_ending, texts.strings))
        stored_endings = list(map(classify_ending, texts.strings))

    joined_ids: dict[tuple[int, Ending], Member] = {}

    def join_member(text: int, member: Member) -> Member:
        if isinstance(member, str):
            return respace_answer(member, stored_endings[text], endings[text])
        if (key := (member, endings[text])) not in joined_ids:
            joined_ids[key] = _join_token_id(texts, text, *key)
        return joined_ids[key]

    joined: list[JoinedAnswers] = []
    index_by_key: dict[tuple[tuple[Answer, ...], Ending, Ending], int] = {}
    indices = []
    for text, key in enumerate(zip(answers, stored_endings, endings, strict=True)):
        indices.append(index := index_by_key.setdefault(key, len(joined)))
        if index == len(joined):
            joined.append(
                tuple(tuple(join_member(text, member) for member in get_answer_members(answer)) for answer in key[0])
            )
    return joined, indices


def append_answers(texts: TokenizedTexts) -> list[Tokens]:
    """Return each text with its right answer and then with any wrong one; of a set, with its first member."""
    tokenizer = texts.context.tokenizer
    joined, indices = join_answers(texts)
    entries = [(text, answer[0]) for text, index in enumerate(indices) for answer in joined[index]]
    # Tokenized with its prompt, since an answer alone may split differently. A TemplatedText keeps its type.
    strings = {
        index: type(prompt)(prompt + answer)
        for index, (text, answer) in enumerate(entries)
        if isinstance(answer, str) and not isinstance(prompt := texts.rendered[text], TokenIds)
    }
    tokens = dict(zip(strings, tokenizer.encode_prompts(list(strings.values()), exact=True), strict=True))
    for index, (text, answer) in enumerate(entries):
        if index not in tokens:
            tokens[index] = texts.tokens[text] + _encode_member(tokenizer, answer)
    sequences = [tokens[index] + tokenizer.after_answer for index in range(len(entries))]
    tokenizer.check_sequences([texts.strings[text] for text, _ in entries], sequences)
    return sequences


def _encode_member(tokenizer: Tokenizer, member: Member) -> Tokens:
    return (member,) if isinstance(member, int) else tokenizer.encode_answers([member])[0]


def _join_token_id(texts: TokenizedTexts, text: int, token: int, ending: Ending) -> Member:
    """Validate the answer id `token`. An id from another tokenizer is typically out of range, or begins no word."""
    tokenizer = texts.context.tokenizer
    piece = tokenizer.decode_next_token(texts.tokens[text], token)
    if piece and ending == "space" and not piece[0].isspace():
        # Some tokenizers make a space a separate token, as before a digit. The answer then includes it.
        if tokenizer.encode_answers([f" {piece}"])[0][1:] == (token,):
            return f" {piece}"
        ending = "word"
    if piece is None or needs_space(ending, piece):
        problem = "is outside the vocabulary" if piece is None else f"would join {piece!r} to the last word"
        hint = "" if piece is None else f" If that is meant, pass {format_option('exact_answers', True)}."
        raise InputError(
            f"The answer {token} to {format_excerpt(texts.strings[text])} is a token id that {problem} in "
            f"{texts.context.info}, so these ids seem to come from another tokenizer. Give the answers as text, or "
            f"use the model that they are for.{hint}"
        )
    return token
