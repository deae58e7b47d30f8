"""Calls the public functions for an explorer, and caches their latest results."""

import threading
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping
from itertools import count
from typing import Any

from cachetools import LRUCache, cached

import tlloc
from tlloc.core.errors import InputError, check_choice
from tlloc.explorer.model_lock import MODEL_LOCK
from tlloc.explorer.pasted import parse_pasted_pairs
from tlloc.explorer.view import View
from tlloc.interventions.ablation import Ablation
from tlloc.localization.activations import Activations
from tlloc.localization.ranking import Ranking
from tlloc.stimuli.pairs import Pairs
from tlloc.units.direction import Direction
from tlloc.units.selection import Selection
from tlloc.units.sets import Units
lazy from tlloc.directions.classes import get_label_classes

# The capacity of each LRU cache. Captures and runs use the most memory.
_CACHE_SIZES = {"split": 64, "capture": 3, "attribution": 32, "contrast": 32, "run": 2, "ablation": 4, "learned": 8}
_MAX_CIRCUIT_EDGES = 200
_CIRCUIT_PAIRS = 48
_CIRCUIT_STEPS = 60


class Session:
    """An explorer's data and results. Without a model, the phenomena are captures, and offer only contrasts.

    Attributes:
        options: The protocol, for every function.
        origins: The selections behind units that were assigned from Python, so that a test on their pairs is flagged.
    """

    def __init__(
        self, model: Any, phenomena: Mapping[str, Any], train_pairs: int, test_pairs: int, seed: int, protocol: Any
    ) -> None:
        self.model, self.initial_phenomena = model, phenomena
        self.origins: list[Selection] = []
        self.pasted: dict[str, Pairs] = {}
        self._paste_counter = count(1)  # never reused, since results are cached by name
        self.phenomena = ChainMap(self.pasted, phenomena)  # type: ignore[arg-type]
        self.train_pairs, self.test_pairs, self.seed = train_pairs, test_pairs, seed
        self.options = {"protocol": protocol}
        self._caches = _make_caches()
        self._lock = threading.Lock()
        self._reference_run: tlloc.CachedRun | None = None

    def add_pasted_pairs(self, text: str) -> str:
        """Parse `text` as a new phenomenon, and return its name."""
        name = next(name for n in self._paste_counter if (name := f"pasted {n}") not in self.phenomena)
        self.pasted[name] = parse_pasted_pairs(text, name)
        return name

    def get_pairs(self, name: str) -> Pairs:
        check_choice("phenomenon", name, self.phenomena)
        stimuli = self.phenomena[name]
        return stimuli.pairs if isinstance(stimuli, Activations) else stimuli

    def get_train_test_split(self, name: str) -> tuple[Pairs, Pairs]:
        """Return the training pairs, which select units, and the test pairs of phenomenon `name`."""

        def split_pairs() -> tuple[Pairs, Pairs]:
            train, test = self.get_pairs(name).split(seed=self.seed, **self.options)
            return train.sample(self.train_pairs, seed=self.seed), test.sample(self.test_pairs, seed=self.seed)

        return self._get_or_compute("split", name, split_pairs)

    def get_test_pairs(self, view: View) -> Pairs:
        name = view.tested_on or view.phenomenon
        return (
            self.get_pairs(name).sample(self.test_pairs, seed=self.seed)
            if self.uses_all_pairs_for_testing(view)
            else self.get_train_test_split(name)[1]
        )

    def uses_all_pairs_for_testing(self, view: View) -> bool:
        """Pasted pairs may be few, so all are test pairs unless their training half selects the units."""
        return view.tested_on in self.pasted and view.tested_on != view.phenomenon

    def get_activations(self, name: str, site: str) -> Activations:
        if self.model is None:
            return self._get_or_compute("capture", (name, site), lambda: self.initial_phenomena[name].at(site))
        return self._compute_with_model(
            "capture",
            (name, site),
            lambda: tlloc.capture(self.model, self.get_train_test_split(name)[0], site, **self.options),
        )

    def get_ranking(self, view: View, name: str | None = None) -> Ranking:
        name = name or view.phenomenon
        if view.ranking == "contrast":
            return self._get_or_compute(
                "contrast",
                (name, view.site, view.statistic),
                lambda: self.get_activations(name, view.site).contrast(view.statistic).without_activations(),
            )
        return self._compute_with_model(
            "attribution",
            (name, view.site),
            lambda: tlloc.attribute(
                self.model, self.get_train_test_split(name)[0], view.site, net_of_damage=True, **self.options
            ),
        )

    def get_units(self, view: View) -> Units:
        ranking = self.get_ranking(view)
        if view.picked is None:
            return ranking.top(n=min(view.k, len(ranking.order)))
        source_names = [name for name in view.picked_on if name in self.phenomena and self.model is not None]
        selections = [
            Selection(self.get_train_test_split(name)[0], ranking.protocol, ranking.sites) for name in source_names
        ]
        return Units(ranking.units_at(view.picked), selections=[*self.origins, *selections])

    def get_circuit(self, name: str) -> Units:
        def learn_circuit() -> Units:
            train = self.get_train_test_split(name)[0].sample(_CIRCUIT_PAIRS, seed=self.seed)
            cfg = self.model.cfg
            n = min(_MAX_CIRCUIT_EDGES, 3 * cfg.n_layers * cfg.n_heads)
            return tlloc.find_circuit(self.model, train, n=n, steps=_CIRCUIT_STEPS, seed=self.seed, **self.options)

        return self._compute_with_model("learned", ("circuit", name), learn_circuit)

    def get_direction(self, name: str) -> tuple[Direction, list[str]]:
        """Return the direction at the middle layer and first region, and the names of its two classes."""

        def fit_direction() -> tuple[Direction, list[str]]:
            train = self.get_train_test_split(name)[0]
            label = next((key for key in ("number", "base_type") if len(set(train.metadata.get(key, ()))) == 2), None)
            method = "svd" if label is None else "mean_difference"
            directions = tlloc.find_directions(self.model, train, method=method, label=label, **self.options)
            layer = len(directions.vectors) // 2
            direction = directions[layer, directions.regions[directions.is_fitted[layer].argmax()]]
            return direction, ["bad", "good"] if label is None else list(map(str, get_label_classes(train, label)))

        return self._compute_with_model("learned", ("direction", name), fit_direction)

    def release_model(self) -> None:
        with MODEL_LOCK:
            self.model = None
            self._caches = _make_caches()
            self._reference_run = None

    def get_cached_run(self, view: View) -> tlloc.CachedRun:
        test_pairs = self.get_test_pairs(view)
        return self._compute_with_model(
            "run", test_pairs, lambda: tlloc.CachedRun(self.model, test_pairs, **self.options)
        )

    def get_ablation(self, view: View) -> Ablation:
        units = self.get_units(view)
        key = (self.get_test_pairs(view), units.selections, units.members)
        return self._compute_with_model("ablation", key, lambda: self.get_cached_run(view).ablate(units, controls=0))

    def check_model(self) -> None:
        """Record the model's state in a run of one pair. Raises if `model` is not a model."""
        self._reference_run = self._reference_run or tlloc.CachedRun(self.model, Pairs(["a b"], ["a c"]))

    def invalidate_if_changed(self) -> bool:
        """Clear the caches if the model's weights or hooks have changed, and return whether they have."""
        with MODEL_LOCK:
            if self._reference_run is None or self._reference_run.is_current:
                return False
            self._caches = _make_caches()
            self._reference_run = None
            return True

    def _compute_with_model[T](self, kind: str, key: Hashable, compute: Callable[[], T]) -> T:
        def compute_under_lock() -> T:
            if self.model is None:
                raise InputError("This needs the model, and the explorer was given captures alone.")
            with MODEL_LOCK:
                self.check_model()
                return self._get_or_compute(kind, key, compute)  # another thread may have cached it meanwhile

        return self._get_or_compute(kind, key, compute_under_lock)

    def _get_or_compute[T](self, kind: str, key: Hashable, compute: Callable[[], T]) -> T:
        result: T = cached(self._caches[kind], lambda: key, self._lock)(compute)()
        return result


def _make_caches() -> dict[str, LRUCache]:
    return {kind: LRUCache(size) for kind, size in _CACHE_SIZES.items()}
