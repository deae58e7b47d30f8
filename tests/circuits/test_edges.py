"""Edges equal a reference computation in which every head has separate inputs, one prompt at a time."""

import json
from contextlib import ExitStack
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from numpy.testing import assert_allclose
from samples import LONG
from tiny import DENSE, save_model

import tlloc
from tlloc import CachedRun, InputError, Pairs, Units

PROMPTS = Pairs(
    ["The pilot is ~ ^", "The are was", f"{LONG} The are was"],
    ["The are is ~ ^", "The is was", f"{LONG} The pilot was"],
    [(" are", " is"), (" is", " was"), (" a", " is")],
)
EDGES = (
    "embed->L0.H1.q embed->L1.H2.k L0.H3->L2.H1.v L0.H0->L1.H3.k "
    "L0.MLP->L2.H2.q L0.H2->L1.MLP L1.MLP->logits L2.H1->logits"
)
NORMS = {"gpt2": ("ln_1", "ln_2")}


class ReferenceEdges:
    """Edge patching with only Hugging Face. A head with a patched input needs a separate forward pass."""

    def __init__(self, reference):
        self.reference = reference
        self.kind = reference.model.config.get_text_config().model_type
        self.n_heads = reference.n_heads

    def read_outputs(self, text):
        """Return each source node's output, by position."""
        recorded = {}
        blocks = self.reference.blocks
        with blocks[0].register_forward_pre_hook(lambda _, x: recorded.update(embed=x[0][0])):
            vectors, mlps = (torch.tensor(self.reference.read_features(text, site)) for site in ("head", "mlp_out"))
        for layer, block in enumerate(blocks):
            project = attrgetter(self.reference._attn_end)(block)
            recorded[f"L{layer}.MLP"] = mlps[:, layer]
            for head in range(self.n_heads):
                head_only = vectors[:, layer] * (torch.arange(self.n_heads) == head).repeat_interleave(
                    vectors.shape[-1] // self.n_heads
                )
                output = project(head_only) - project(0 * head_only)
                if hasattr(block, "post_feedforward_layernorm"):
                    norm = block.post_attention_layernorm
                    total = project(vectors[:, layer])
                    output = output * (1 + norm.weight) * torch.rsqrt(total.square().mean(-1, keepdim=True) + norm.eps)
                recorded[f"L{layer}.H{head}"] = output
        return recorded

    def compute_margin(self, text, answers, target=None, added=None):
        """Return the logit difference of `answers`, with `added` added to the input of `target`."""
        hooks = {}
        with ExitStack() as stack:
            if target and target.kind == "head":
                hooks["head", target.layer] = partial(
                    self._replace_head, target.head, self._compute_head_outputs(text, target, added)
                )
            elif target:
                stack.enter_context(self._get_norm(target).register_forward_pre_hook(lambda _, x: x[0] + added))
            logits = self.reference._run(text, False, hooks)[1][0, -1]
        return np.subtract(*(logits[self.reference.encode_text(answer)[1]].item() for answer in answers))

    def _replace_head(self, head, source, x):
        x = x.clone().unflatten(2, (self.n_heads, -1))
        x[:, :, head] = source.unflatten(2, (self.n_heads, -1))[:, :, head]
        return x.flatten(2)

    def _compute_head_outputs(self, text, target, added):
        block = self.reference.blocks[target.layer]
        recorded = []
        attention = attrgetter(self.reference._attn_end.partition(".")[0])(block)
        projection, get_column_mask = self._get_projection(attention, target.input)
        norm = self._get_norm(target)

        def mix_outputs(module, inputs, output):
            return torch.where(
                get_column_mask(output.shape[-1]), module.forward(norm.forward(recorded[0] + added)), output
            )

        with (
            norm.register_forward_pre_hook(lambda _, x: recorded.append(x[0])),
            projection.register_forward_hook(mix_outputs),
        ):
            self.reference._run(text, False, {("head", target.layer): recorded.append})
        return recorded[-1]

    def _get_projection(self, attention, name):
        """Return the projection module for input `name`, and a function that masks its output columns."""
        index = "qkv".index(name)
        if hasattr(attention, "q_proj"):
            return getattr(attention, f"{name}_proj"), lambda width: torch.tensor(True)
        if self.kind == "gpt2":
            return attention.c_attn, lambda width: torch.arange(width) * 3 // width == index
        if self.kind == "phi3":
            return attention.qkv_proj, lambda width: torch.tensor([0, 0, 1, 2]).repeat_interleave(width // 4) == index
        return attention.query_key_value, lambda width: torch.arange(width) * 3 * self.n_heads // width % 3 == index

    def _get_norm(self, target):
        if target.kind == "logits":
            return next(
                m
                for name, m in self.reference.model.named_modules()
                if name.endswith((".ln_f", "final_layer_norm", "model.norm"))
            )
        block = self.reference.blocks[target.layer]
        second = (
            "pre_feedforward_layernorm" if hasattr(block, "post_feedforward_layernorm") else "post_attention_layernorm"
        )
        return getattr(block, NORMS.get(self.kind, ("input_layernorm", second))[target.kind == "mlp"])

    @torch.no_grad()
    def compute_drops(self, edge, strength=1.0):
        """Return the decrease in each good prompt's score when `edge` is corrupted."""
        drops = []
        for (good, bad), answers in zip(PROMPTS, PROMPTS.answers, strict=True):
            change = self.read_outputs(bad)[str(edge.source)] - self.read_outputs(good)[str(edge.source)]
            drops.append(
                self.compute_margin(good, answers) - self.compute_margin(good, answers, edge.target, strength * change)
            )
        return np.array(drops)


def list_all_edges(model):
    return tlloc.attribute(model, PROMPTS, "edge", method="patching").top(percent=100)


def test_empty_and_full_edge_sets_reproduce_the_bad_and_good_runs(any_model):
    run = CachedRun(any_model, PROMPTS)
    edges = list_all_edges(any_model)
    gaps = run.score().difference
    for selected, direction, expected in ((edges[:0], "restore", 0), (edges, "restore", 1), (edges, "corrupt", -1)):
        assert_allclose(run.patch(selected, direction=direction).changes[0], expected * gaps, atol=2e-4)
    alternating = edges[:150:2]
    restored = run.patch(edges - alternating).changes[0]
    corrupted = run.patch(alternating, direction="corrupt").changes[0]
    assert_allclose(restored - gaps, corrupted, atol=2e-4)
    top_edges = edges[:40]  # so that some nodes need not run
    assert_allclose(
        run.patch(top_edges).changes[0] - gaps, run.patch(edges - top_edges, direction="corrupt").changes[0], atol=2e-4
    )


def test_single_edges_equal_reference_hooks_and_finite_differences(any_model, get_reference_model, request):
    reference = ReferenceEdges(get_reference_model(request.node.callspec.params["any_model"][0]))
    reference.read_outputs = cache(reference.read_outputs)
    run = CachedRun(any_model, PROMPTS)
    scores = {edge: edge.score for edge in list_all_edges(any_model)}
    for edge in Units(EDGES):
        assert_allclose(
            -run.patch(edge, direction="corrupt").changes[0], reference.compute_drops(edge), rtol=1e-3, atol=5e-5
        )
        slope = (reference.compute_drops(edge, 0.01) - reference.compute_drops(edge, -0.01)).mean() / 0.02
        assert scores[edge] == pytest.approx(slope, rel=0.03, abs=2e-4)


def test_integrated_gradients_from_the_embedding_sum_to_the_gap(model):
    edges = tlloc.attribute(model, PROMPTS, "edge", steps=60).top(percent=100)
    total = sum(edge.score for edge in edges if str(edge.source) == "embed")
    assert total == pytest.approx(tlloc.score(model, PROMPTS).mean_difference, abs=0.03)


def test_edge_attributions_sum_over_regions(model):
    whole, *parts = (
        tlloc.attribute(model, PROMPTS, "edge", method="patching", positions=region)
        for region in (None, "difference", "suffix")
    )
    assert_allclose(parts[0].values + parts[1].values, whole.values, atol=1e-6)
    assert {edge.region for edge in parts[1].top(n=5)} == {"suffix"}
    run = CachedRun(model, PROMPTS)
    direct = whole.top(percent=100).where(lambda edge: edge.target.kind == "logits")
    assert run.patch(direct, direction="corrupt", by_region=True).values == pytest.approx([0, 0, 1], abs=1e-3)


def test_edges_support_unit_operations(model, tmp_path):
    prompts = tlloc.load_benchmark("sample")["determiner_noun_prompts"][:40]
    prompts = Pairs([f"{t} are was" for t in prompts.good], [f"{t} is was" for t in prompts.good], [(" a", " is")] * 40)
    ranking = tlloc.attribute(model, prompts, "edge", method="patching")
    top = ranking.top(n=20)
    assert [abs(edge.score) for edge in top] == sorted(np.abs(ranking.values[0]))[:-21:-1]
    assert Units([(str(edge.source), str(edge.target)) for edge in top]) == Units(" ".join(top.names)) == top
    assert tlloc.overlap({"a": top, "b": top[:5] & top})["a", "b"] == 25
    check = tlloc.cross_validate(ranking, n=20)
    assert check.consistency > check.control
    estimates = tlloc.check_estimates(model, prompts, ranking, n=3)
    corrupted = CachedRun(model, prompts).patch(top[2], direction="corrupt")
    assert (estimates.estimated[2], estimates.actual[2]) == pytest.approx(
        (top[2].score, -corrupted.changes.mean()), abs=1e-5
    )
    assert "Not held out" in repr(CachedRun(model, prompts).patch(top))
    for index, result in enumerate((ranking, top, check)):
        result.save(tmp_path / f"{index}.safetensors")
        loaded = tlloc.load(tmp_path / f"{index}.safetensors")
        assert loaded.to_frame().equals(result.to_frame())
        assert repr(loaded) == repr(result)
        assert loaded.plot().data

    run = CachedRun(model, prompts)
    circuit = tlloc.find_circuit(model, prompts, n=20, steps=40)
    assert circuit.names == tlloc.find_circuit(model, prompts, n=20, steps=40).names
    report = tlloc.check_circuit(model, prompts, circuit)
    assert report.error == run.patch(circuit).error < run.patch(top).error
    assert report.plot().data
    assert "faithfulness" in repr(report)
    assert run.patch(tlloc.find_circuit(model, prompts, error=0.4, steps=5)).error <= 0.4


def test_pairs_of_unequal_length_are_excluded_and_counted(model):
    longer = Pairs([*PROMPTS.good, "The pilot is"], [*PROMPTS.bad, "The ~~ is"], [*PROMPTS.answers, (" a", " is")])
    ranking = tlloc.attribute(model, longer, "edge")
    assert_allclose(ranking.values, tlloc.attribute(model, PROMPTS, "edge").values)
    assert "1 more left out, in which the token lengths differ" in repr(ranking)
    actual, expected = (CachedRun(model, pairs).patch(ranking.top(n=60)) for pairs in (longer, PROMPTS))
    assert_allclose([actual.unequal, actual.values, actual.error], [1, expected.values, expected.error], atol=1e-3)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda m: tlloc.find_circuit(m, Pairs(["It is"], ["It are"])), "Write prompts"),
        (lambda m: Units("L2.H0->L1.MLP"), "runs backwards"),
        (lambda m: Units("L0.H0->L1.H1"), "q, k or v"),
        (lambda m: Units("L0.H0->logits L0.H1"), "not both"),
        (lambda m: CachedRun(m, PROMPTS).patch("L0.H9->logits"), "has no edge"),
        (lambda m: tlloc.ablate(m, PROMPTS, "L0.H0->logits"), "only be patched"),
        (lambda m: tlloc.localize(m, PROMPTS, "edge"), "no activation"),
        (lambda m: tlloc.find_circuit(m, PROMPTS, n=10**6), "Cannot select"),
        (
            lambda m: tlloc.find_circuit(m, Pairs(["a is", "a are"], ["a are", "a is"], [(" a", " b")] * 2), n=5),
            "too small",
        ),
    ],
)
def test_invalid_input_is_refused(model, invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(model)


def test_models_that_cannot_be_split_are_refused(load, tmp_path):
    post_norm_model = tlloc.load_model(save_model("llama", tmp_path, config=hf.Olmo2Config(**DENSE)))
    for model in (load("bert"), post_norm_model):
        with pytest.raises(tlloc.NotApplicableError, match="cannot be split into edges"):
            tlloc.attribute(model, PROMPTS, "edge")


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_interrupt_during_circuit_learning_restores_the_model(get_model_directory, family, monkeypatch):
    model = tlloc.load_model(get_model_directory(family))
    before = tlloc.score(model, PROMPTS).good

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("tlloc.engine.edges.edits._EdgePass._on_projection", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tlloc.find_circuit(model, PROMPTS[:1], n=10)
    assert model.cfg.n_key_value_heads == 2
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert (tlloc.score(model, PROMPTS).good == before).all()


def read_five_token_prompts(model, file, n):
    pairs = tlloc.read_pairs(file)
    count_tokens = lambda text: len(model.tokenizer(text, add_special_tokens=False)["input_ids"])  # noqa: E731
    lengths = [
        tuple(map(count_tokens, (*texts, *answers))) for texts, answers in zip(pairs, pairs.answers, strict=True)
    ]
    return pairs[[row == (5, 5, 1, 1) for row in lengths]][:n]


@pytest.mark.real
def test_gpt2_reproduces_the_reference_scores_and_faithfulness(data):
    model = tlloc.load_model("gpt2")
    reference = json.loads((Path(__file__).parents[1] / "reference/gpt2-edges.json").read_text())
    train, test = (
        read_five_token_prompts(model, data / f"feature-circuits/nounpp_{s}.json", n)
        for s, n in (("train", 96), ("test", 48))
    )
    ranking = tlloc.attribute(model, train, "edge")
    run = CachedRun(model, test)
    assert ranking.grid.size == 32491
    scores = {edge: edge.score for edge in ranking.top(n=100)}
    for source, target, score in reference["integrated_gradients_top_60"]:
        assert scores[tlloc.Edge.parse((source, target))] == pytest.approx(score, abs=0.002)
    for n, expected in reference["faithfulness_of_top"].items():
        result = run.patch(ranking.top(n=int(n)))
        assert_allclose([result.values, result.error], [expected, reference["error_of_top"][n]], atol=0.01)
