"""Records how units were selected."""

from collections.abc import Iterable
from dataclasses import dataclass

from tlloc.core.protocol import Protocol
from tlloc.core.storage import storable
from tlloc.stimuli.pairs import Stimuli
from tlloc.units.model_info import ModelInfo


@storable(field_names={"stimuli": "pairs"})
@dataclass(frozen=True)
class Selection:
    """A ranking's stimuli, protocol and sites, and the text of its damage penalty, if it had one."""

    stimuli: Stimuli
    protocol: Protocol
    sites: tuple[str, ...]
    text: tuple[str, ...] = ()


def make_source_labels(model: ModelInfo | None, sources: Iterable[Selection]) -> dict[str, str]:
    """Return the model, revision, protocol and stimulus digest for a saved file's header."""
    sources = list(sources)
    return {
        "model": str(model or ""),
        "revision": (model and model.revision) or "",
        "protocol": " ".join(dict.fromkeys(str(source.protocol) for source in sources)),
        "pairs_digest": " ".join(dict.fromkeys(source.stimuli.digest for source in sources)),
    }
