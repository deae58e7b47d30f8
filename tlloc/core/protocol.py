"""The choices of method on which tlloc's default and the paper differ."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from tlloc.core.errors import InputError, check_choice
from tlloc.core.storage import storable


@storable
@dataclass(frozen=True)
class Protocol:
    """How sentences are tokenized, scored, split and ablated. Use `tlloc.DEFAULT` or `tlloc.PAPER`.

    Attributes:
        special_tokens: Exactly one BOS, or whatever the plain Hugging Face tokenizer adds.
        sentence_score: The sum or the mean of the log-probabilities of all tokens but the first.
        folds: A seeded shuffle that keeps pairs sharing a sentence together, or runs in file order.
        mean_fill: Each unit's own mean over all tokens, or one scalar for each site, taken from last tokens.
        controls: Random sets with as many units in each layer as the ablated set, or drawn from any layer.
        masking: A masked model scores a token with the rest of its word masked too, or with that token alone.
        edited: By default an edit spares BOS, or else it is made at every position.
        ungated_neurons: A contrast compares the positive part of an ungated MLP's neurons, or their absolute values.
    """

    special_tokens: Literal["bos", "tokenizer"] = "bos"
    sentence_score: Literal["sum", "mean"] = "sum"
    folds: Literal["shuffled", "contiguous"] = "shuffled"
    mean_fill: Literal["per_unit", "scalar"] = "per_unit"
    controls: Literal["per_layer", "anywhere"] = "per_layer"
    masking: Literal["within_word", "token"] = "within_word"
    edited: Literal["after_bos", "everywhere"] = "after_bos"
    ungated_neurons: Literal["positive_part", "absolute"] = "positive_part"

    def __post_init__(self) -> None:
        for field in fields(self):
            check_choice(f"value for {field.name}", getattr(self, field.name), get_args(field.type))

    def __str__(self) -> str:
        return next((name for name, protocol in PROTOCOLS.items() if protocol == self), repr(self))

    @staticmethod
    def _migrate_fields(saved: dict[str, Any], version: int) -> dict[str, Any]:
        """Migrate the `saved` fields of format `version`. A paper protocol gets the paper's values of newer fields."""
        if saved["special_tokens"] != "tokenizer":
            return saved
        if version <= 2:
            saved = saved | {"masking": "token", "edited": "everywhere"}
        return saved | {"ungated_neurons": "absolute"} if version <= 3 else saved


DEFAULT = Protocol()
PAPER = Protocol("tokenizer", "mean", "contiguous", "scalar", "anywhere", "token", "everywhere", "absolute")
PROTOCOLS = {"default": DEFAULT, "paper": PAPER}

# Choices that each call makes, under either protocol.
POOLINGS = ("last", "mean", "difference", "after_difference")
FILLS = ("zero", "mean", "resample")


def resolve_protocol(protocol: Protocol | str) -> Protocol:
    if isinstance(protocol, Protocol):
        return protocol
    if not isinstance(protocol, str):
        raise InputError(f"protocol must be tlloc.DEFAULT, tlloc.PAPER or a Protocol, not {protocol!r}.")
    check_choice("protocol", protocol.lower(), PROTOCOLS)
    return PROTOCOLS[protocol.lower()]
