"""Builds each explorer panel's data for a view. static/requests.js lists the fields on which each depends."""

import base64
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tlloc
from tlloc.circuits.graph import compute_graph_layout
from tlloc.explorer.code import generate_code
from tlloc.explorer.model_lock import MODEL_LOCK
from tlloc.explorer.session import Session
from tlloc.explorer.view import MAX_TOP_UNITS, PAGE_PAIRS, View
from tlloc.interventions.views import get_leak_warnings
from tlloc.localization.ranking import Ranking
from tlloc.localization.views import describe_statistic
from tlloc.results.formatting import format_correlation, format_points
from tlloc.results.rendering import render_html
from tlloc.stimuli.pairs import Pairs
from tlloc.stimuli.views import describe_amount
from tlloc.stimuli.words import find_first_difference, mark_differences
from tlloc.units.edge import Node
from tlloc.units.sites import SITES
from tlloc.units.views import describe_sites
lazy from tlloc.circuits.check import restore_edges

Data = dict[str, Any]

CONTROL_COUNT = 4
_BIN_COUNT = 24
_EXTREME_COUNT = 3
_NEW_TOKEN_COUNT = 12
_MAX_TRACED_UNITS = 8


def build_ranking_panel(session: Session, view: View) -> Data:
    return _encode_heatmap(session.get_ranking(view), view.k)


def build_comparison_panel(session: Session, view: View) -> Data:
    other_ranking = session.get_ranking(view, view.other)
    return _encode_heatmap(other_ranking, view.k) | {
        "correlation": format_correlation(tlloc.compare(session.get_ranking(view), other_ranking, n=1).correlation)
    }


def build_card_panel(session: Session, view: View) -> Data:
    """Summarize a unit from the cached activations, without running the model."""
    acts = session.get_activations(view.phenomenon, view.site)
    (unit,) = acts.grid.get_units_at(np.array([view.unit]))
    frame = (
        acts.to_frame(unit).rename(columns={str(unit): "value"}).sort_values("value", ascending=False, kind="stable")
    )
    edges = np.histogram_bin_edges(frame["value"], _BIN_COUNT)
    counts = {side: np.histogram(rows["value"], edges)[0].tolist() for side, rows in frame.groupby("label")}
    extremes = {
        "most": frame.head(_EXTREME_COUNT).to_dict("records"),
        "least": frame.tail(_EXTREME_COUNT)[::-1].to_dict("records"),
    }
    pooling_text = {"last": "at the last token", "mean": "as the mean over the tokens"}.get(str(acts.pooling))
    return {
        "read": pooling_text or f"at {acts.pooling!r}",
        "low": float(edges[0]),
        "high": float(edges[-1]),
        "means": [float(frame["value"][frame["label"] == side].mean()) for side in ("good", "bad")],
        **counts,
        **extremes,
    }


def build_page_panel(session: Session, view: View) -> Data:
    (unit,) = session.get_activations(view.phenomenon, view.site).grid.get_units_at(np.array([view.unit]))
    pairs = session.get_train_test_split(view.phenomenon)[1].sample(PAGE_PAIRS, seed=session.seed)
    with MODEL_LOCK:
        return {"html": render_html(tlloc.inspect(session.model, pairs, unit, **session.options))}


def build_ablation_panel(session: Session, view: View) -> Data:
    effect = session.get_ablation(view)
    before, after = effect.intact, effect.ablated
    rows = [
        {
            "good": mark_differences(good, bad),
            "bad": mark_differences(bad, good),
            "answers": effect.pairs.answers and effect.pairs.answers[index],
            "before": float(before.margin[index]),
            "after": float(after.margin[index]),
        }
        for index, (good, bad) in enumerate(effect.pairs)
    ]
    # Flipped pairs first, then by decreasing drop in the margin.
    rows.sort(key=lambda row: (not row["before"] > 0 >= row["after"], row["after"] - row["before"]))  # type: ignore[operator]
    return {
        "intact": [before.accuracy, *before.interval],
        "ablated": [after.accuracy, *after.interval],
        "drop": format_points(effect.drop, effect.drop_interval),
        "flipped": len(effect.flipped),
        "recovered": len(effect.recovered),
        "pairs": rows,
        "warnings": get_leak_warnings(effect),
    }


def build_control_panel(control_index: int, session: Session, view: View) -> Data:
    """Ablate one random set. Each is a separate request, so that a new selection need not wait for all of them."""
    controls = tlloc.random_controls(session.get_units(view), CONTROL_COUNT, seed=session.seed, **session.options)
    with MODEL_LOCK:
        return {"accuracy": session.get_cached_run(view).ablate(controls[control_index], controls=0).ablated.accuracy}


def build_damage_panel(session: Session, view: View) -> Data:
    with MODEL_LOCK:
        return {"damage": session.get_ablation(view).damage}


def build_generation_panel(session: Session, view: View) -> Data:
    units = session.get_units(view)
    prompt = _get_prompt(session, view)
    model = session.model
    options = session.options

    def generate_continuation() -> Data:
        return {
            "text": tlloc.generate(model, prompt, _NEW_TOKEN_COUNT, **options),
            "next": tlloc.next_tokens(model, prompt, **options),
        }

    with MODEL_LOCK:
        intact = generate_continuation()
        with tlloc.ablating(model, units, **options):
            ablated = generate_continuation()
        texts = tlloc.Texts([prompt])
        activations = tlloc.CachedRun(model, texts, **options).activations(view.site)[0]
        report = tlloc.tokenize(model, texts, pooling="mean", **options)
    # Drop BOS, and merge the tokens that are parts of one character.
    token_span = slice(*report.read[0])
    values = (np.linalg.norm(activations, axis=-1) if view.site == "head" else activations.values)[token_span]
    tokens = report.tokens[0][token_span]
    values = np.maximum.reduceat(values, [0, *(index + 1 for index, piece in enumerate(tokens[:-1]) if piece)])
    return {
        "prompt": prompt,
        "intact": intact["text"],
        "ablated": ablated["text"],
        "next": [intact["next"], ablated["next"]],
        "tokens": [*filter(None, tokens[:-1]), tokens[-1]],
        "units": [[str(unit), values[:, unit.layer, unit.index].tolist()] for unit in units[:_MAX_TRACED_UNITS]],
    }


def build_circuit_panel(session: Session, view: View) -> Data:
    edges = session.get_circuit(view.phenomenon)
    links, coordinates, columns = compute_graph_layout(edges)
    info = session.get_ranking(view).model
    max_score = max(abs(edge.score) for edge in edges)

    def get_click_target(node: Node) -> Data | None:
        if node.kind == "head":
            return {"site": "head", "unit": node.layer * info.n_heads + node.head}
        return {"site": "neuron", "unit": node.layer * info.d_mlp + node.neurons[0]} if node.neurons else None

    return {
        "columns": list(columns.items()),
        "nodes": [
            {"name": str(node), "at": point, "opens": get_click_target(node)}
            for (node, _), point in coordinates.items()
        ],
        "edges": [
            {
                "name": str(edge),
                "input": edge.target.input,
                "size": edge.score / max_score,
                "ends": [coordinates[end] for end in ends],
            }
            for edge, ends in links.items()
        ],
    }


def build_faithfulness_panel(session: Session, view: View) -> Data:
    edges = session.get_circuit(view.phenomenon)
    remaining = edges - [edges[index] for index in view.cut]
    with MODEL_LOCK:
        result = restore_edges(session.get_cached_run(replace(view, tested_on=None)), remaining)
    return {"faithfulness": float(result.values), "error": float(result.error), "pairs": len(result.pairs)}


def build_steering_panel(session: Session, view: View) -> Data:
    direction, classes = session.get_direction(view.phenomenon)
    prompt = _get_prompt(session, view)
    assert direction.magnitude is not None
    amount = view.strength * direction.magnitude
    with (
        MODEL_LOCK,
        tlloc.steering(session.model, direction, add=amount, **session.options) if amount else nullcontext(),
    ):
        next_tokens = tlloc.next_tokens(session.model, prompt, **session.options)
    return {"direction": str(direction), "classes": classes, "prompt": prompt, "next": next_tokens}


def build_code_panel(session: Session, view: View) -> Data:
    return {"code": generate_code(session, view)}


MODEL_FREE_PANELS: dict[str, Callable[[Session, View], Data]] = {
    "ranking": build_ranking_panel,
    "comparison": build_comparison_panel,
    "card": build_card_panel,
    "code": build_code_panel,
}
PANELS = MODEL_FREE_PANELS | {
    "ablation": build_ablation_panel,
    "page": build_page_panel,
    "damage": build_damage_panel,
    "generation": build_generation_panel,
    "circuit": build_circuit_panel,
    "faithfulness": build_faithfulness_panel,
    "steering": build_steering_panel,
}
PANELS |= {f"control{index}": partial(build_control_panel, index) for index in range(CONTROL_COUNT)}


def _encode_heatmap(ranking: Ranking, k: int) -> Data:
    # The colour scale saturates at a high rank. Scaled to the extreme value, all other units would be blank.
    top_indices = ranking.order[: max(ranking.grid.size // 1000, 4)]
    return {
        "shape": ranking.values.shape,
        "letter": SITES[ranking.sites[0]].letter,
        "values": _encode_array(ranking.values, "<f4"),
        "order": _encode_array(ranking.order[: max(MAX_TOP_UNITS, k)], "<i4"),
        "neutral": ranking.neutral,
        "scale": float(np.abs(ranking.values.flat[top_indices[-1:]] - ranking.neutral).sum()) or 1.0,
        "label": describe_statistic(ranking),
        "source": f"{describe_sites(ranking.sites)} of {ranking.model}, ranked on {describe_amount(ranking.pairs)}",
    }


def _encode_array(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def _get_prompt(session: Session, view: View) -> str:
    return view.prompt or _get_default_prompt(session.get_test_pairs(view))


def _get_default_prompt(pairs: Pairs) -> str:
    """Return the first good sentence up to the word in which its pair differs, as a prompt."""
    good = pairs.good[0]
    word = None if pairs.answers or not pairs.paired else find_first_difference(good, pairs.bad[0])[0]
    return good[: word[0]].rstrip() or good[: word[1]] if word else good
