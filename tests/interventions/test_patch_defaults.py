"""Column labels of sweeps, and edges whose restoration is zero by construction."""

import pytest

import tlloc

PROMPTS = tlloc.Pairs(
    ["The pilot is was", "The pilot a was"], ["The are is was", "The are a was"], [(" are", " is")] * 2
)
PATH = "embed->L0.H1.v L0.H1->logits"


@pytest.fixture(scope="module")
def run(load):
    return tlloc.CachedRun(load("gpt2"), PROMPTS)


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_sweep_labels_show_both_tokens_where_they_differ(run, direction):
    sweep = run.patch(site="resid", direction=direction)
    assert sweep.tokens[1:] == ("The", " pilot /  are", " is …", " was")
    assert " pilot /  are" in set(sweep.to_frame()["token"])
    assert "pilot" in sweep.plot().data[0].x[2]
    assert "are" in sweep.plot().data[0].x[2]


@pytest.mark.parametrize("edges", ["L1.H2->logits", "embed->L0.MLP", "embed->L0.H0.v L0.H1->logits"])
def test_restoring_disconnected_edges_raises(run, edges):
    for options in ({}, {"by_position": True}):
        with pytest.raises(tlloc.NotApplicableError, match='direction="corrupt"'):
            run.patch(edges, **options)
    assert abs(run.patch(edges, direction="corrupt").values) > 1e-4


@pytest.mark.parametrize("edges", ["embed->logits", "embed->L0.MLP L0.MLP->logits", "embed->L0.H1.q L0.H1->logits"])
def test_restoring_a_path_within_one_position_needs_the_last_tokens_to_differ(load, run, edges):
    with pytest.raises(tlloc.NotApplicableError, match=r'same token.*direction="corrupt"'):
        run.patch(edges)
    prompts = tlloc.Pairs(["The pilot"], ["The are"], [(" are", " is")])
    assert abs(tlloc.CachedRun(load("gpt2"), prompts).patch(edges).values) > 1e-5


@pytest.mark.parametrize("options", [{"positions": -1}, {"positions": 2}, {"by_position": True}], ids=str)
def test_restoring_at_positions_that_break_every_path_raises(run, options):
    with pytest.raises(tlloc.NotApplicableError, match='direction="corrupt"'):
        run.patch(PATH, **options)


def test_find_circuit_refuses_positions_that_break_every_path(load):
    with pytest.raises(tlloc.NotApplicableError, match="no path to the logits"):
        tlloc.find_circuit(load("gpt2"), PROMPTS[:1], n=5, positions=-1)


def test_restoring_a_connected_path_has_an_effect(run):
    assert abs(run.patch(PATH).values) > 1e-4
    assert run.patch(PATH, positions=[2, 4]).values == pytest.approx(run.patch(PATH).values, abs=1e-4)


def test_circuit_check_of_one_edge_fails_visibly_and_omits_completeness(load):
    check = tlloc.check_circuit(load("gpt2"), PROMPTS, "embed->L0.MLP")
    assert check.faithfulness == 0
    assert "Not a circuit" in repr(check)
    assert "completeness" not in repr(check)
    assert "Not a circuit" not in repr(tlloc.check_circuit(load("gpt2"), PROMPTS, PATH))
