"""Sets of units, which record their model and the stimuli that selected them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

lazy import pandas as pd

from tlloc.core.errors import InputError
from tlloc.core.storage import storable
from tlloc.results.interface import Result
from tlloc.stimuli.pairs import Stimuli
from tlloc.units.autoencoder import Autoencoder, extract_autoencoders, merge_autoencoders
from tlloc.units.direction import Direction
from tlloc.units.edge import ARROW, Edge
from tlloc.units.grid import Grid
from tlloc.units.kinds import KIND_BY_SITE, Member, UnitKind, get_kind
from tlloc.units.model_info import ModelInfo
from tlloc.units.selection import Selection, make_source_labels
from tlloc.units.sites import SITES
from tlloc.units.unit import Unit


@storable
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Units(Result):
    """An immutable, ordered set of units, with `&`, `|` and `-`.

    `Ranking.top` gives one, best unit first, that works on its own model alone. One written by hand,
    as `Units("L5.H1 L7.N12")`, works on any model that has those units, unless it is given a `model`.
    "L7.N12@9" and "L7.N12@subject" are edited at that position or region alone. Edges are units too,
    written as "L7.H4->logits", and a set of them is a circuit.
    """

    members: tuple[Member, ...]
    model: ModelInfo | None
    selections: tuple[Selection, ...]
    empty_at: tuple[str, ...]  # the sites of the set that an empty one was taken from
    autoencoders: tuple[Autoencoder, ...]

    def __init__(
        self,
        members: Any = (),
        model: ModelInfo | None = None,
        selections: Iterable[Selection] = (),
        empty_at: Iterable[str] = (),
        autoencoders: Iterable[Autoencoder] = (),
    ) -> None:
        if isinstance(members, Units):
            model = model or members.model
            selections = (*members.selections, *selections)
            empty_at = members.empty_at
            autoencoders = (*members.autoencoders, *autoencoders)
        elif isinstance(members, str):
            members = re.findall(r"[^\s,]+", ARROW.sub("->", members))
        elif isinstance(members, Member):
            members = [members]
        elif isinstance(members, Result) or not isinstance(members, Iterable):
            raise InputError(
                f"Expected units, not {type(members).__name__}. Pass ranking.top(percent=1), or names such as 'L5.H1'."
            )
        if not isinstance(model, ModelInfo | None):
            raise InputError("model must be the .model of a result or of other units; or leave it out.")
        units = tuple(dict.fromkeys(map(_parse_member, members)))
        if len({KIND_BY_SITE[unit.site] for unit in units}) > 1:
            raise InputError("A set holds edges, directions, features or ordinary units, not both kinds. Use two sets.")
        for direction in (unit for unit in units if isinstance(unit, Direction)):
            model = model or direction.model
            selections = (*selections, direction.selection) if direction.selection else selections
        autoencoders = merge_autoencoders([*autoencoders, *(model.autoencoders if model else ())])
        if model:
            model = model.add_autoencoders(autoencoders)
            for unit in units:
                KIND_BY_SITE[unit.site].check_in_model(unit, model)
        vars(self).update(members=units, model=model, selections=tuple(dict.fromkeys(selections)))
        vars(self).update(empty_at=() if units else tuple(empty_at), autoencoders=autoencoders)

    @property
    def names(self) -> list[str]:
        return [str(unit) for unit in self]

    @property
    def sites(self) -> tuple[str, ...]:
        """The sites that these units are at, or were selected from."""
        used_sites = {unit.site for unit in self}.union(
            self.empty_at, *(selection.sites for selection in self.selections)
        )
        return tuple(site for site in KIND_BY_SITE if site in used_sites)

    @property
    def kind(self) -> UnitKind:
        return get_kind([unit.site for unit in self.members[:1]] or self.sites)

    @property
    def display_package(self) -> str:
        return self.kind.display_package

    @cached_property
    def has_positions(self) -> bool:
        """Whether some unit is at one position, as "L5.N1308@9" is."""
        return any(getattr(unit, "position", None) is not None for unit in self)

    def group_by_position(self) -> dict[int | str | None, Units]:
        """Return the units at each position, without their positions. The key None has those that have none."""
        if not self.has_positions:
            return {None: self}
        groups = defaultdict(list)
        for unit in self:
            groups[unit.position].append(replace(unit, position=None))
        return {position: self._derive(units) for position, units in groups.items()}

    def without_positions(self) -> Units:
        """Return each of these units once, at no position."""
        return self._derive(replace(unit, position=None) for unit in self) if self.has_positions else self

    @property
    def grid(self) -> Grid | None:
        """All the units of the model at these units' sites, if the model is known and they have no positions."""
        return (
            self.kind.make_grid(self.model, self.sites)
            if self.model and self.sites and not self.has_positions
            else None
        )

    def of_model(self, model: ModelInfo | None) -> Units:
        """Return these units as units of `model`. It is an error if they belong to another model."""
        if self.model and model:
            self.model.check_same_model(model)
        return Units(self, model)

    def with_sae(self, sae: Any) -> Units:
        """Attach a SAELens SAE (or several) to features that were loaded, or written by hand as in "L8.F123"."""
        if not (autoencoders := extract_autoencoders(sae, self.autoencoders)):
            raise InputError(f"with_sae takes an SAE from SAELens, or a list of them, not {type(sae).__name__}.")
        return Units(self, autoencoders=autoencoders)

    def hook_indices(self) -> dict[str, list[int]]:
        """Return the units' indices by hook point, for plain TransformerLens. They index the axis after position."""
        indices: dict[str, list[int]] = {}
        for unit in self:
            if unit.site not in SITES:
                raise InputError(f"{unit} is not a coordinate of a hook point, so it has no index there.")
            if unit.position is not None:
                raise InputError(
                    f"{unit} has a position, which an index cannot hold. Call hook_indices on each set of "
                    "group_by_position(), or on without_positions()."
                )
            name = SITES[unit.site].get_hook_name(masked=bool(self.model and self.model.masked))
            indices.setdefault(f"blocks.{unit.layer}.{name}", []).append(unit.index)
        return indices

    def leaks_into(self, pairs: Stimuli) -> int:
        """Count the pairs that share a sentence with those that selected these units."""
        return int(pairs.sharing_a_sentence(text for s in self.selections for text in s.stimuli.strings).sum())

    def where(self, keep: Callable[[Any], bool]) -> Units:
        """Return the units that pass a test, such as `lambda unit: unit.layer > 5`."""
        return self._derive(filter(keep, self))

    def to_frame(self) -> pd.DataFrame:
        return self.kind.to_frame(self.members)

    def __and__(self, other: UnitsLike) -> Units:
        other_units = Units(other)
        return self._combine(other_units, (unit for unit in self if unit in other_units))

    def __or__(self, other: UnitsLike) -> Units:
        other_units = Units(other)
        return self._combine(other_units, (*self, *other_units))

    def __sub__(self, other: UnitsLike) -> Units:
        other_units = Units(other)
        return self._combine(other_units, (unit for unit in self if unit not in other_units))

    def _derive(self, members: Iterable[Member]) -> Units:
        return Units(members, self.model, self.selections, self.sites, self.autoencoders)

    def _combine(self, other: Units, members: Iterable[Unit]) -> Units:
        return Units(
            members,
            other.of_model(self.model).model,
            self.selections + other.selections,
            self.sites,
            self.autoencoders + other.autoencoders,
        )

    @overload
    def __getitem__(self, rank: int) -> Any: ...
    @overload
    def __getitem__(self, rank: slice) -> Units: ...
    def __getitem__(self, rank: int | slice) -> Any:
        if isinstance(rank, slice):
            return self._derive(self.members[rank])
        return self.members[rank]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __contains__(self, unit: object) -> bool:
        return (_parse_member(unit) if isinstance(unit, str | tuple) else unit) in self._member_set

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Units):
            return NotImplemented
        different_models = self.model and other.model and not self.model.is_same_model(other.model)
        digests = [{(a.layer, a.digest) for a in units.autoencoders} for units in (self, other)]
        different_saes = len(digests[0] | digests[1]) > len(dict(digests[0] | digests[1]))
        return self._member_set == other._member_set and not different_models and not different_saes

    def __hash__(self) -> int:
        return hash(self._member_set)

    @cached_property
    def _member_set(self) -> frozenset[Member]:
        return frozenset(self.members)

    def _get_header_labels(self) -> dict[str, str]:
        return make_source_labels(self.model, self.selections)


UnitsLike = Units | Member | str | Iterable[Any]


def _parse_member(unit: Any) -> Any:
    if isinstance(unit, Member):
        return unit
    is_edge = isinstance(unit, tuple) or (isinstance(unit, str) and ARROW.search(unit))
    return Edge.parse(unit) if is_edge else Unit.parse(unit)


def check_named_sets(sets: object, function: str) -> None:
    if not isinstance(sets, Mapping) or not sets:
        raise InputError(
            f"{function} takes named sets of units, as in {{'anaphor': units, 'subject-function': others}}."
        )
