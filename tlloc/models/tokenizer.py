"""Converts texts to token sequences, with the special tokens that the protocol specifies."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import batched
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from tlloc.core.errors import InputError, format_excerpt
from tlloc.core.protocol import Protocol
from tlloc.core.sequences import Tokens
from tlloc.models.identity import SpecialTokens, get_origin
from tlloc.models.model_adapter import ModelAdapter
from tlloc.stimuli.answers import Ending, classify_ending, strip_trailing_space
from tlloc.stimuli.text_types import Chat, TokenIds
from tlloc.stimuli.words import UNSPACED

_TEXTS_PER_CHUNK = 512  # a tokenizer's encodings are far larger than the ids that we keep

_PROBE_REPLY = {"role": "assistant", "content": "a"}
_DEFAULT_DATE = "2024-07-26"  # which Llama 3's templates write if they have no clock
# transformers passes no callable to a template, so a macro shadows its strftime_now.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for directive, value in date_directives %}{% set date.text = date.text.replace(directive, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}"
)


class TemplatedText(str):
    """The output of a chat template. It contains its own special tokens, so none is added."""

    __slots__ = ()


class Tokenizer:
    """A model's tokenizer under one protocol.

    Attributes:
        before: The special tokens that precede every text but a chat. As many of a chat's own tokens count as special.
        after: The special tokens that follow every text but a chat.
        after_answer: The special tokens that follow a prompt's answer. Only a masked model depends on them.
        masked: Whether the model is a masked one, which gets its tokenizer's special tokens under any protocol.
        unknown: The id of the out-of-vocabulary token, if there is one.
    """

    def __init__(self, adapter: ModelAdapter, protocol: Protocol) -> None:
        self._adapter = adapter
        self._tokenizer = adapter.model.tokenizer
        if self._tokenizer is None:
            raise InputError(f"{adapter.info} has no tokenizer. Load it with tlloc.load_model, or give it one.")
        self.masked = adapter.info.masked
        self.vocabulary_size = int(adapter.model.cfg.d_vocab)
        self.before, self.after, self._has_bos = self._resolve_special_tokens(protocol)
        self.after_answer = self.after if self.masked else ()
        has_unknown = self._tokenizer.unk_token not in (None, self._tokenizer.eos_token, self._tokenizer.bos_token)
        self.unknown: int | None = self._tokenizer.unk_token_id if has_unknown else None
        self.has_offsets = bool(getattr(self._tokenizer, "is_fast", False))
        self._masks_words = self.masked and self.has_offsets and protocol.masking == "within_word"
        self._continuations: dict[Tokens, set[int]] = {}

    def encode(self, texts: Sequence[str], *, truncate: bool = False, ends: list[int] | None = None) -> list[Tokens]:
        """Tokenize `texts`. A text longer than the context is truncated if `truncate` is true, and otherwise an error.

        Args:
            ends: A list to extend with each token's end offset in characters; 0 for a special token.
        """
        if ends is not None and not self.has_offsets:
            raise InputError(
                f"The tokenizer of {self._adapter.info} cannot tell where words and regions are. Use token positions."
            )
        sequences = []
        interned_ids: dict[int, int] = {}  # one int per id: a fifth of the memory
        for raw_chunk in batched(texts, _TEXTS_PER_CHUNK, strict=False):
            chunk = list(map(self.render_chat, raw_chunk))
            strings = ["" if isinstance(text, TokenIds) else text for text in chunk]
            encoded = self._tokenize(strings, return_offsets_mapping=self._masks_words or ends is not None)
            for index, ids in enumerate(encoded["input_ids"]):
                if isinstance(text := chunk[index], TokenIds):
                    sequences.append(self._add_special_tokens(text, ends))
                    continue
                is_chat = isinstance(chunk[index], TemplatedText)
                n_duplicates = len(self.before) if is_chat else self._count_duplicate_prefix(ids)
                before, after = (ids[:n_duplicates], ()) if is_chat else (self.before, self.after)
                if not (content_ids := ids[n_duplicates:]):
                    raise InputError(
                        f"{format_excerpt(raw_chunk[index])} is empty once tokenized for {self._adapter.info}. "
                        "Remove or rewrite it."
                    )
                tokens = (*before, *map(interned_ids.setdefault, content_ids, content_ids, strict=True))
                sequences.append((tokens[: self._adapter.context_length - len(after)] if truncate else tokens) + after)
                if ends is not None:
                    content_ends = (end for _, end in encoded["offset_mapping"][index][n_duplicates:])
                    ends += (*[0] * len(before), *content_ends, *[0] * len(after))
                if self._masks_words:
                    continuations = _find_continuations(
                        chunk[index], encoded.word_ids(index), encoded["offset_mapping"][index]
                    )
                    self._continuations[sequences[-1]] = {
                        len(self.before) - n_duplicates + position for position in continuations
                    }
        self.check_sequences(texts, sequences)
        return sequences

    def encode_prompts(self, prompts: Sequence[str], *, exact: bool = False) -> list[Tokens]:
        """Return the tokens from which each prompt's next token is predicted: without `after`.

        Args:
            exact: Keep a trailing space. Otherwise it is left to the next token.
        """
        sequences = self.encode(prompts if exact else list(map(self.render_prompt, prompts)))
        return [
            tokens[: len(tokens) - self.count_closing_tokens(prompt)]
            for prompt, tokens in zip(prompts, sequences, strict=True)
        ]

    def decode_continuation(self, prompt: Tokens, continuation: Tokens) -> str:
        """Return the text that `continuation` adds to `prompt`. Decoded alone, it may lose a leading space."""
        prompt_text, full_text = (str(self._tokenizer.decode(tokens)) for tokens in (prompt, prompt + continuation))
        return (
            full_text.removeprefix(prompt_text)
            if full_text.startswith(prompt_text)
            else str(self._tokenizer.decode(continuation))
        )

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens that end a generated text. A chat model may have several."""
        config = getattr(getattr(self._adapter.model, "original_model", None), "generation_config", None)
        ids = getattr(config, "eos_token_id", None)
        return {self._tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])} - {None}

    def count_closing_tokens(self, text: str) -> int:
        """Return the number of special tokens that `encode` appends to `text`."""
        return 0 if isinstance(text, Chat | TemplatedText) else len(self.after)

    def encode_answers(self, answers: Sequence[str]) -> list[Tokens]:
        """Tokenize `answers` without a prompt. Each follows a newline, or some tokenizers would prepend a space."""
        (anchor,) = self._tokenize(["\n"])["input_ids"]
        encoded = self._tokenize([f"\n{answer}" for answer in answers])["input_ids"]
        return [
            tuple(
                ids[len(anchor) :] if ids[: len(anchor)] == anchor != ids else self._tokenize([answer])["input_ids"][0]
            )
            for answer, ids in zip(answers, encoded, strict=True)
        ]

    def decode_next_token(self, sequence: Tokens, token: int) -> str | None:
        """Return the text that `token` appends to `sequence`, or None if `token` is outside the vocabulary."""
        if token >= min(len(self._tokenizer), self.vocabulary_size):
            return None
        last_text, extended_text = self._tokenizer.batch_decode([list(sequence[-1:]), [*sequence[-1:], token]])
        return str(extended_text.removeprefix(last_text))

    def get_word_range(self, sequence: Tokens, position: int) -> range:
        """Return the positions that are masked together with `position`. `sequence` must come from `encode`."""
        continuations = self._continuations.get(sequence, ())
        start = position
        stop = position + 1
        while start in continuations:
            start -= 1
        while stop in continuations:
            stop += 1
        return range(start, stop)

    def decode_tokens(self, sequence: Tokens) -> list[str]:
        """Decode each token of `sequence` separately."""
        return list(self._tokenizer.batch_decode([[token] for token in sequence]))

    def decode_whole_characters(self, sequence: Tokens) -> tuple[list[str], list[int]]:
        """Return `decode_tokens` with the tokens of each character joined, and each piece's start position."""
        texts, starts = list[str](), list[int]()
        for position, piece in enumerate(self.decode_tokens(sequence)):
            if texts and texts[-1].endswith("\ufffd") and piece.startswith("\ufffd"):
                texts[-1] = self._tokenizer.decode(sequence[starts[-1] : position + 1])
            else:
                texts.append(piece)
                starts.append(position)
        return texts, starts

    def _add_special_tokens(self, text: TokenIds, ends: list[int] | None) -> Tokens:
        """Add the special tokens around `text`, unless it has them. Extend `ends` as `encode` does."""
        start = self._count_duplicate_prefix(list(text.ids))
        stop = len(text.ids) - len(self.after) * (text.ids[len(text.ids) - len(self.after) :] == self.after)
        if start >= stop:
            raise InputError(
                f"{format_excerpt(text)} is empty but for special tokens of {self._adapter.info}. Add a token."
            )
        if ends is not None:
            id_ends = [match.end() for match in re.finditer(r"\d+", text)]
            ends += (*[0] * len(self.before), *id_ends[start:stop], *[0] * len(self.after))
        return self.before + text.ids[start:stop] + self.after

    def _count_duplicate_prefix(self, ids: list[int]) -> int:
        """Return the number of leading `ids` that duplicate `before`, such as a BOS that the user typed."""
        return len(self.before) if tuple(ids[: len(self.before)]) == self.before else 0

    def _tokenize(self, texts: Sequence[str], **options: bool) -> Any:
        return self._tokenizer(
            list(texts),
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
            **options,
        )

    def render_chat(self, text: str) -> str:
        """Apply the model's chat template if `text` is a chat. Return any other text unchanged."""
        if not isinstance(text, Chat):
            return text
        try:
            return self._apply_template(text)
        except (ValueError, TypeError, TemplateError) as error:
            advice = "Check the chat's options" if text.options else "Use an instruction-tuned model"
            raise InputError(
                f"{self._adapter.info} has no chat template, or one that refuses {format_excerpt(text)}: "
                f"{format_excerpt(str(error), 120)}. {advice}, or give the prompts as plain text."
            ) from error

    def render_prompt(self, prompt: str) -> str:
        """Return `render_chat(prompt)` without a trailing space, which tokenizers attach to the next word."""
        text = self.render_chat(prompt)
        return type(text)(strip_trailing_space(text)) if text.endswith(" ") else text

    def classify_prompt_ending(self, prompt: str) -> Ending:
        """Classify the end of the text that the model sees, which for a chat is the template's output."""
        if isinstance(prompt, TokenIds):  # which keep any trailing space
            text = self._tokenizer.decode(prompt.ids[-4:]) or " "
            return "open" if text.endswith(" ") else classify_ending(text)
        ending = classify_ending(text := self.render_chat(prompt))
        if not isinstance(prompt, Chat) or text[-1].isspace():
            return ending
        if prompt.messages[-1]["role"] == "assistant":  # the template may have trimmed the prefill
            return "space" if prompt.messages[-1]["content"].endswith(" ") else ending
        # After a marker such as "[/INST]", some templates write a space before the reply and some do not.
        with suppress(ValueError, TemplateError):
            with_reply = self._apply_template(Chat([*prompt.messages, _PROBE_REPLY], prompt.options))
            endings: dict[str, Ending] = {f"{text} a": "word", f"{text}a": "open"}
            return endings.get(with_reply, ending)
        return ending

    def _apply_template(self, chat: Chat) -> TemplatedText:
        if self.masked:
            raise ValueError("a masked language model takes no chats")
        is_prefill = chat.messages[-1]["role"] == "assistant"
        date = datetime.fromisoformat(chat.options.get("date", _DEFAULT_DATE))
        arguments: dict[str, Any] = {"add_generation_prompt": not is_prefill, "continue_final_message": is_prefill}
        if not self._has_bos:
            arguments["bos_token"] = ""
        if "date" in chat.options:
            arguments["date_string"] = date.strftime("%d %b %Y")
        arguments |= chat.options
        template = self._tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        if "strftime_now" in template:
            arguments |= {"chat_template": _STRFTIME_MACRO + template, "date_directives": _format_directives(date)}
        return TemplatedText(self._tokenizer.apply_chat_template(list(chat.messages), tokenize=False, **arguments))

    def check_sequences(self, texts: Sequence[str], sequences: Sequence[Tokens]) -> None:
        info = self._adapter.info
        context_length = self._adapter.context_length
        vocabulary_size = self._adapter.model.cfg.d_vocab
        for text, sequence in zip(texts, sequences, strict=True):
            if len(sequence) > context_length:
                raise InputError(
                    f"{format_excerpt(text)} is {len(sequence):,} tokens long, but the context of {info} holds "
                    f"{context_length:,}. tlloc never truncates: shorten the text or leave it out."
                )
            if max(sequence) >= vocabulary_size:
                raise InputError(
                    f"{format_excerpt(text)} has token {max(sequence)}, which is outside the vocabulary of {info}. "
                    "Use the tokenizer that the model was trained with."
                )

    def _resolve_special_tokens(self, protocol: Protocol) -> tuple[Tokens, Tokens, bool]:
        uses_bos = protocol.special_tokens == "bos" and not self.masked
        try:
            # TransformerLens has enabled BOS in its copy of the tokenizer, so reload the tokenizer.
            special = get_origin(self._adapter.model).special_tokens or _load_special_tokens(
                self._tokenizer.name_or_path
            )
        except (OSError, ValueError) as error:
            if not uses_bos:
                raise InputError(
                    "This protocol adds the plain tokenizer's special tokens, but the tokenizer of "
                    f"{self._adapter.info} cannot be loaded afresh. Load the model with tlloc.load_model."
                ) from error
            special = get_special_tokens(self._tokenizer)
        if uses_bos and not special.start:
            raise InputError(
                f"The tokenizer of {self._adapter.info} has no token with which to begin a text. Set its bos_token and "
                "pass it to load_model, or use protocol=tlloc.PAPER."
            )
        return (special.start, (), special.has_bos) if uses_bos else (special.before, special.after, special.has_bos)


def get_special_tokens(tokenizer: Any, config: Any = None) -> SpecialTokens:
    """Find the special tokens. A text starts with the tokenizer's own first token, else BOS, else EOS."""
    bare_ids, full_ids = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    offset = next(i for i in range(len(full_ids) + 1) if full_ids[i : i + len(bare_ids)] == bare_ids)
    candidates = (tokenizer.bos_token_id, tokenizer.eos_token_id, getattr(config, "bos_token_id", None))
    start = tuple(full_ids[:offset]) or tuple(token for token in candidates if token is not None)[:1]
    return SpecialTokens(
        tuple(full_ids[:offset]), tuple(full_ids[offset + len(bare_ids) :]), start, tokenizer.bos_token is not None
    )


@cache
def _load_special_tokens(name: str) -> SpecialTokens:
    return get_special_tokens(AutoTokenizer.from_pretrained(name, trust_remote_code=False))


@cache
def _format_directives(date: datetime) -> tuple[tuple[str, str], ...]:
    """Return each strftime directive with its value, also in the unpadded form, as in "%-d"."""
    padded = [(f"%{letter}", date.strftime(f"%{letter}")) for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"]
    return (*padded, *((f"%-{directive[1]}", value.lstrip("0 ") or "0") for directive, value in padded))


def _find_continuations(text: str, words: Sequence[int | None], offsets: Sequence[tuple[int, int]]) -> Iterator[int]:
    """Yield the positions that continue a word. Skip unspaced scripts, where a "word" may be a whole sentence."""
    for index in range(1, len(words)):
        if words[index] == words[index - 1] and not re.search(
            f"[{UNSPACED}]", text[offsets[index - 1][0] : offsets[index][1]]
        ):
            yield index
