"""One unit's page, as HTML without scripts."""

import numpy as np

from tlloc.inspection.classes import get_histogram_classes
from tlloc.inspection.inspection import REGION_SAMPLE_SIZE, Inspection, get_unit_position
from tlloc.inspection.summary_text import SALIENCE_THRESHOLD, describe_output_source, describe_pooling, describe_score
from tlloc.results.rendering import Summary, render_page, render_template, summarize
from tlloc.results.style import GREEN, PURPLE
from tlloc.stimuli.pairs import Pairs
from tlloc.units.views import describe_source

_BIN_COUNT = 24
_MAX_QUERY_COUNT = 24  # bounds the size of the attention panel, which is quadratic in the text's length
_SITE_DESCRIPTIONS = {
    "neuron": "one number, computed at each token, by which a fixed vector is added to what later layers read",
    "head": (
        "a part that copies information to each token from the tokens it attends to. Its activation is the size "
        "of what it copies"
    ),
    "feature": "a pattern in the model's activations that a sparse autoencoder has learned to detect",
    "direction": "a weighted sum of a layer's activations. Its activation is that sum",
}


@summarize.register
def _summarize_inspection(page: Inspection) -> Summary:
    return Summary(str(page.unit), [("from", describe_source(page)), ("summary", page.summary)])


@render_page.register
def _render_inspection(page: Inspection) -> str:
    classes = get_histogram_classes(page.stimuli, page.activations, page.preference)
    bin_edges = np.histogram_bin_edges(page.activations, _BIN_COUNT)
    shares = [np.histogram(values, bin_edges)[0] / len(values) for values in classes.values()]
    is_of_pairs = isinstance(page.stimuli, Pairs)
    text_count = len(page.activations) + page.provenance.left_out
    first_example = page.examples[0]
    query_index = first_example.read_index or len(first_example.tokens) - 1
    first_query = max(query_index + 1 - _MAX_QUERY_COUNT, 1)
    # The first token's activation is often an outlier, so it is excluded from the colour scale.
    token_values = [
        example.values[1:] if len(example.values) > 1 else example.values
        for example in (*page.examples, *page.most, *page.least)
    ]
    color_scale = max(float(np.abs(values).max()) for values in token_values) or 1.0
    color_scale = max(color_scale, 1.0) if page.unit.site == "neuron" else color_scale  # an inactive neuron stays pale

    def get_background(value: float, scale: float = color_scale) -> str:
        return f"{GREEN if value > 0 else PURPLE}{round(200 * min(abs(np.nan_to_num(value)) / scale, 1)):02x}"

    return render_template(
        "inspection/unit_page.html",
        summary=Summary(str(page.unit), [("from", describe_source(page))]),
        site_description=_SITE_DESCRIPTIONS.get(
            page.unit.site, "one coordinate of a vector that the model computes at each token"
        ),
        get_attention_background=lambda share: f"#808080{round(230 * np.nan_to_num(share)):02x}",
        format_number=lambda value, style="z.2f": "" if np.isnan(value) else format(value, style),
        page=page,
        salience_threshold=SALIENCE_THRESHOLD,
        is_of_pairs=is_of_pairs,
        has_position=get_unit_position(page.unit) is not None,
        shows_every_text=not is_of_pairs and text_count <= len(page.examples),
        score=describe_score(page.stimuli),
        pooling=describe_pooling(page),
        output_source=describe_output_source(page),
        region_sample_size=REGION_SAMPLE_SIZE,
        has_intervals=page.by_region and np.isfinite(page.by_region.effects[:, 1]).any(),
        query_index=query_index,
        query_indices=range(first_query, min(first_query + _MAX_QUERY_COUNT, len(first_example.tokens))),
        classes=classes,
        histogram=np.array(shares) / np.max(shares),
        bin_edges=bin_edges,
        color_scale=color_scale,
        get_background=get_background,
        max_effect_size=max([1.0, *map(abs, page.phenomena.values())]),
    )
