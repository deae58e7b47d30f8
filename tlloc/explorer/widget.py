"""The explorer as a Jupyter widget, and as a page."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any

import anywidget
import traitlets
from cachetools import LRUCache

from tlloc.core.errors import InputError, check_choice, check_count
from tlloc.core.files import PathLike, write_page
from tlloc.core.protocol import DEFAULT, Protocol, resolve_protocol
from tlloc.explorer import panels
from tlloc.explorer.code import generate_code
from tlloc.explorer.model_lock import register_cell_lock
from tlloc.explorer.session import Session
from tlloc.explorer.view import RANKINGS, View
from tlloc.localization.activations import Activations
from tlloc.localization.ranking import Ranking
from tlloc.localization.statistics import STATISTICS
from tlloc.stimuli.benchmarks import load_benchmark
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.texts import Texts
from tlloc.units.sets import Units, UnitsLike
from tlloc.units.sites import SITES

_STATIC = files(__package__).joinpath("static")
# Concatenated, since a widget's module cannot import other files.
_SCRIPT = "\n".join(
    _STATIC.joinpath(f"{name}.js").read_text("utf-8")
    for name in ("dom", "requests", "charts", "panels", "graph", "main")
)
_STYLE = _STATIC.joinpath("explorer.css").read_text("utf-8")
_EXPORTED_CARD_COUNT = 50
_RESPONSE_CACHE_SIZE = 8
_KERNEL_ONLY_PANELS = ("circuit", "faithfulness", "steering")

# One executor for each request queue, so that model-free requests do not wait for the model.
_EXECUTORS = {queue: ThreadPoolExecutor(1, f"tlloc-{queue}") for queue in ("quick", "model")}


def explore(
    model: Any,
    stimuli: Pairs | Activations | Mapping[str, Pairs] | Mapping[str, Activations] | None = None,
    *,
    train_pairs: int = 100,
    test_pairs: int = 64,
    seed: int = 0,
    protocol: Protocol | str = DEFAULT,
    **view: Any,
) -> Explorer:
    """Open a widget in which to rank units, inspect them, switch them off and see which judgements change.

    Args:
        model: None to explore saved captures, which offer statistics and overlaps.
        stimuli: A benchmark, a dict of pairs, or one set of pairs; by default the built-in sample.
            Without a model, one capture or a dict of them.
        train_pairs: Units are ranked on at most this many pairs, from one half of a phenomenon.
        test_pairs: They are ablated on at most this many, from the other half.
        view: What to show first, as for `Explorer.show`.
    """
    for name, count in (("train_pairs", train_pairs), ("test_pairs", test_pairs)):
        check_count(name, count, 1)
    check_count("seed", seed, 0)
    phenomena: Any = load_benchmark("sample") if stimuli is None and model is not None else stimuli
    if isinstance(phenomena, Pairs | Activations):
        phenomena = {(phenomena if isinstance(phenomena, Pairs) else phenomena.pairs).name or "pairs": phenomena}
    expected_type = Activations if model is None else Pairs
    first_value = next(iter(phenomena.values()), None) if isinstance(phenomena, Mapping) else phenomena
    if isinstance(texts := getattr(first_value, "stimuli", first_value), Texts):
        texts.check_paired("explore", "stimuli")
    if not isinstance(phenomena, Mapping) or not isinstance(first_value, expected_type):
        raise InputError(
            "explore takes a model and a benchmark or pairs, as in explore(model, tlloc.Pairs(good, bad)); or None "
            "and captures, as in explore(None, acts)."
        )
    explorer = Explorer(Session(model, phenomena, train_pairs, test_pairs, seed, resolve_protocol(protocol)))
    explorer.show(**view)
    return explorer


class Explorer(anywidget.AnyWidget):
    """The widget that `explore` returns. Its properties follow the choices made on the page."""

    _esm, _css = _SCRIPT, _STYLE
    # The page's initial state, which it reloads whenever "revision" changes.
    _setup = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._revision = 0
        self._epoch = 0
        first_phenomenon = next(iter(session.initial_phenomena))
        if session.model is None:
            self._sites = [
                site for site in SITES if all(site in acts.sites for acts in session.initial_phenomena.values())
            ]
            self._rankings: tuple[str, ...] = ("contrast",)
            if not self._sites:
                raise InputError("These captures have no site in common. Capture them all at the same site.")
        else:
            session.check_model()
            self._sites = list(SITES)
            self._rankings = RANKINGS
        ranking = self._rankings[0] if session.get_pairs(first_phenomenon).paired else "contrast"
        self._view = View(
            first_phenomenon, "neuron" if "neuron" in self._sites else self._sites[-1], ranking, "welch_t", 30
        )
        self._responses: LRUCache[str, dict[str, Any]] = LRUCache(_RESPONSE_CACHE_SIZE)
        self.on_msg(self._handle_message)
        register_cell_lock(self.refresh)

    @property
    def units(self) -> Units:
        """The selected units. Assign to it to select others."""
        self.refresh()
        return self._session.get_units(self._view)

    @units.setter
    def units(self, units: UnitsLike) -> None:
        self.show(units=units)

    @property
    def ranking(self) -> Ranking:
        """The ranking on the map."""
        self.refresh()
        return self._session.get_ranking(self._view)

    @property
    def code(self) -> str:
        """The code that reproduces the view, given `model` (or `captures`)."""
        return generate_code(self._session, self._view)

    def show(
        self,
        phenomenon: str | None = None,
        *,
        site: str | None = None,
        ranking: str | None = None,
        statistic: str | None = None,
        k: int | None = None,
        units: UnitsLike | None = None,
        unit: UnitsLike | None = None,
        compare_with: str | None = None,
        tested_on: str | None = None,
    ) -> None:
        """Change the view from Python. What is left out stays as it is.

        Args:
            ranking: "attribution", net of damage, or "contrast". Giving a `statistic` implies the latter.
            k: Select this many of the top units.
            units: Select these units instead. They must all be at one site.
            unit: Open this unit's page.
        """
        requested_units = Units(() if units is None else units) | (() if unit is None else unit)
        sites = {member.site for member in requested_units} | ({site} if site else set())
        if len(sites) > 1:
            raise InputError(f"The explorer shows one site at a time, and these are at {', '.join(sorted(sites))}.")
        names = list(self._session.phenomena)
        choices = {
            "phenomenon": (phenomenon, names),
            "site": (next(iter(sites), None), self._sites),
            "ranking": (ranking or (statistic and "contrast"), self._rankings),
            "statistic": (statistic, STATISTICS),
            "other": (compare_with, names),
            "tested_on": (tested_on, names),
        }
        changes: dict[str, Any] = {key: value for key, (value, _) in choices.items() if value is not None}
        for key, value in changes.items():
            check_choice("phenomenon" if key in ("other", "tested_on") else key, value, choices[key][1])
        if changes.get("site", self._view.site) != self._view.site:
            changes |= {"picked": None, "unit": None}
        if changes.get("phenomenon", self._view.phenomenon) != self._view.phenomenon:
            changes |= {"cut": ()}
        if k is not None:
            check_count("k", k, 1)
            changes |= {"k": int(k), "picked": None}
        view = replace(self._view, **changes)
        if units is not None or unit is not None:
            grid = self._session.get_ranking(view).grid
            self._session.origins += requested_units.of_model(grid.model).selections
            view = (
                view
                if units is None
                else replace(view, picked=tuple(map(grid.get_flat_index, Units(units))), picked_on=())
            )
            view = view if unit is None else replace(view, unit=grid.get_flat_index(Units(unit)[0]))
        self._view = view
        self._publish_setup()

    def refresh(self) -> None:
        """Recompute everything if the model's weights or hooks have changed. This also happens after each cell."""
        if self._session.invalidate_if_changed():
            self._epoch += 1
            self._publish_setup()

    def close(self) -> None:
        """Remove the widget, and release the model."""
        self._session.release_model()
        super().close()

    def to_html(self, path: PathLike) -> None:
        """Write the view as a page that needs no kernel and no network. Its map, table and slider still work."""
        self.refresh()
        view = self._view
        panel_names = self._get_panel_names()
        required_values = {"card": view.unit, "page": view.unit, "comparison": view.other}
        requests = [
            (panel, view)
            for panel in panel_names
            if required_values.get(panel, "") is not None and panel not in _KERNEL_ONLY_PANELS
        ]
        requests += [("card", replace(view, unit=unit)) for unit in self.ranking.order[:_EXPORTED_CARD_COUNT].tolist()]
        responses = [
            {"panel": panel, "view": asdict(panel_view), **self._build_response(panel, panel_view)}
            for panel, panel_view in requests
        ]
        contents = json.dumps({"setup": self._setup | {"view": asdict(view)}, "answers": responses})
        contents = contents.replace("<", "\\u003c")  # so that no text can end the script
        script = f'<script type="module">{_SCRIPT}\nmountSavedPage(document.body, {contents});</script>'
        write_page(f"<style>{_STYLE}</style><body>{script}", path)

    def _get_panel_names(self) -> list[str]:
        return list(panels.MODEL_FREE_PANELS if self._session.model is None else panels.PANELS)

    def _publish_setup(self) -> None:
        self._revision += 1
        self._setup = {
            "revision": self._revision,
            "epoch": self._epoch,
            "view": asdict(self._view),
            "phenomena": list(self._session.phenomena),
            "pasted": list(self._session.pasted),
            "sites": {site: SITES[site].description for site in self._sites},
            "rankings": self._rankings,
            "statistics": {name: statistic.title for name, statistic in STATISTICS.items()},
            "panels": self._get_panel_names(),
        }

    def _handle_message(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        if "panel" in message:
            _EXECUTORS[message["queue"]].submit(self._send_response, message)
        elif "awaited" in message:  # Colab delivers only messages sent from this handler, not from a thread
            for request_id in message["awaited"]:
                if response := self._responses.pop(request_id, None):
                    self.send(response)
            self.send({"id": message["id"]})
        elif "pasted" in message:
            self._add_pasted_pairs(message)
        elif "removed" in message:
            self._remove_pasted_pairs(message["removed"])
        elif message["revision"] == self._revision:  # otherwise Python has changed the view since
            self._view = View(**message["view"])
            self._setup = self._setup | {"view": message["view"], "author": message["author"]}

    def _add_pasted_pairs(self, message: dict[str, Any]) -> None:
        try:
            name = self._session.add_pasted_pairs(message["pasted"])
        except InputError as error:
            self.send({"id": message["id"], "error": str(error)})
            return
        self.send({"id": message["id"], "data": {}})
        if message["use"] == "tested_on":
            self._view = replace(self._view, tested_on=name)
        else:
            self._view = replace(self._view, phenomenon=name, tested_on=None, picked=None, cut=())
        self._publish_setup()

    def _remove_pasted_pairs(self, name: str) -> None:
        self._session.pasted.pop(name, None)
        changes: dict[str, Any] = {key: None for key in ("other", "tested_on") if getattr(self._view, key) == name}
        if self._view.phenomenon == name:
            changes |= {"phenomenon": next(iter(self._session.initial_phenomena)), "picked": None, "cut": ()}
        self._view = replace(self._view, **changes)
        self._publish_setup()

    def _send_response(self, request: dict[str, Any]) -> None:
        response = {"id": request["id"], **self._build_response(request["panel"], View(**request["view"]))}
        self._responses[request["id"]] = response
        self.send(response)

    def _build_response(self, panel: str, view: View) -> dict[str, Any]:
        try:
            return {"data": panels.PANELS[panel](self._session, view)}
        except InputError as error:
            return {"error": str(error)}
        except Exception as error:  # there is no cell to show a traceback in
            return {"error": f"{type(error).__name__}: {error}"}
