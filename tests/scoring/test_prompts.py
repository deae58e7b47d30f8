"""A prompt and its answer are joined on the final text of each side, and a chat has its template's ids."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import processors

import tlloc
from tlloc import Chat, Pairs
from tlloc.scoring.model_context import ModelContext
from tlloc.scoring.pairs import TokenizedPairs
from tlloc.study import tasks

GOOD, BAD = "The keys to the cabinet", "The key to the cabinet"
SPACES = [(" ", " "), (" ", ""), ("", " "), ("  ", " ")]
ANSWERS = {"two": ("are", "is"), "sets": (["are", "were"], ["is", "was"]), "long": (["are not"], ["is not", "was"])}
METRICS = [None, "probability_difference", lambda log_probabilities: log_probabilities[:, 300]]

TEMPLATES = {
    "qwen": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>\n{% endif %}{% endif %}",
    "llama": "{{ bos_token }}{% if not date_string is defined %}{% set date_string = strftime_now('%d %b %Y') %}"
    "{% endif %}Date: {{ date_string }}\n{% for m in messages %}<{{ m.role }}>\n\n{{ m.content | trim }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}",
}
QUESTIONS = [[{"role": "user", "content": f"Is a {noun} an animal?"}] for noun in ("dog", "cup")]


@pytest.fixture
def directories(get_model_directory):
    return {family: get_model_directory(family) for family in ("llama", "qwen2")}


def load_chat_model(directory, template, *, appends_eos=False):
    """Return tlloc's model, and an independent Hugging Face model and tokenizer."""
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = template
    if appends_eos:
        special_tokens = [("<s>", 0), ("</s>", 1)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, special_tokens)
    reference = hf.AutoModelForCausalLM.from_pretrained(directory).eval()
    return tlloc.load_model(directory, tokenizer=tokenizer, device="cpu"), reference, tokenizer


def compute_margin(reference, tokenizer, right_text, wrong_text):
    def compute_total(text):
        ids = torch.tensor([tokenizer(text, add_special_tokens=False).input_ids])
        with torch.no_grad():
            return reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum().item()

    return compute_total(right_text) - compute_total(wrong_text)


def get_scores(model, pairs, **options):
    scores = tlloc.score(model, pairs, **options)
    return np.array([scores.good, scores.bad])


def get_tokens(model, pairs, protocol="default"):
    return [list(tokens) for tokens in TokenizedPairs(ModelContext(model, protocol), pairs).tokens]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("answers", [*ANSWERS, "ids"])
def test_trailing_space_does_not_change_scores(model, answers, metric):
    ids = [model.tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" are", " is")]
    answers = [ANSWERS.get(answers, ids)]
    expected = get_scores(model, Pairs([GOOD], [BAD], answers), metric=metric)
    for good_space, bad_space in SPACES:
        pairs = Pairs([GOOD + good_space], [BAD + bad_space], answers)
        np.testing.assert_array_equal(get_scores(model, pairs, metric=metric), expected)


@pytest.mark.parametrize(("good_space", "bad_space"), SPACES)
def test_trailing_space_does_not_change_tokens_patches_or_edits(model, good_space, bad_space):
    def analyze(good_space, bad_space):
        pairs = Pairs.from_regions(
            [{"subject": "The keys", "rest": f" to the cabinet{good_space}"}],
            [{"subject": "The key", "rest": f" to the cabinet{bad_space}"}],
            [("are", "is")],
        )
        report = tlloc.tokenize(model, pairs)
        patched = tlloc.CachedRun(model, pairs).patch("L1.H0", positions="rest").changes
        ablated = tlloc.ablate(model, pairs, "L1.H0", positions=-1, metric="kl").ablated.good
        return report.good, report.bad, report.right, report.read_good.tolist(), patched.tolist(), ablated.tolist()

    assert analyze(good_space, bad_space) == analyze("", "")


@pytest.mark.parametrize(
    ("good", "bad", "answer", "expected"),
    [
        ("1 2 3 ", "1 2 4 ", "5", ("1 2 3 5", "1 2 4 5")),
        ("Voici le", "Voici l'", "arbre", ("Voici le arbre", "Voici l'arbre")),
        ("3+4=", "3 plus 5 is", "7", ("3+4=7", "3 plus 5 is 7")),
        ("if x:\n    ", "if y:\n    ", "pass", ("if x:\n    pass", "if y:\n    pass")),
    ],
)
def test_each_side_is_spaced_by_its_own_ending(directories, good, bad, answer, expected):
    model, reference, tokenizer = load_chat_model(directories["llama"], None)
    wrong = "9" if answer.isdecimal() else "other"
    margins = [compute_margin(reference, tokenizer, f"<s>{t}", f"<s>{t.removesuffix(answer)}{wrong}") for t in expected]
    assert get_scores(model, Pairs([good], [bad], [(answer, wrong)]))[:, 0] == pytest.approx(margins, abs=1e-3)


def test_token_id_that_follows_a_space_token_keeps_the_space(model):
    ids = [model.tokenizer.convert_tokens_to_ids(digit) for digit in "78"]
    by_id, by_text = (get_scores(model, Pairs(["3 + 4 = "], ["3 + 5 = "], [answers])) for answers in (ids, ("7", "8")))
    np.testing.assert_array_equal(by_id, by_text)


def test_sentences_and_exact_prompts_keep_a_trailing_space(model):
    expected = [model.tokenizer(f"<s>{text} ", add_special_tokens=False).input_ids for text in (GOOD, BAD)]
    assert get_tokens(model, Pairs([f"{GOOD} "], [f"{BAD} "])) == expected
    assert get_tokens(model, Pairs([f"{GOOD} "], [f"{BAD} "], [("are", "is")], exact_answers=True)) == expected


@pytest.mark.parametrize("protocol", [tlloc.DEFAULT, tlloc.PAPER])
@pytest.mark.parametrize(
    ("family", "template", "appends_eos"),
    [("qwen2", "qwen", False), ("qwen2", "gemma", False), ("llama", "qwen", True), ("llama", "llama", True)],
)
def test_chat_has_the_ids_and_the_score_of_its_template(directories, family, template, appends_eos, protocol):
    model, reference, tokenizer = load_chat_model(directories[family], TEMPLATES[template], appends_eos=appends_eos)
    options = {"add_generation_prompt": True, "date_string": "26 Jul 2024", "enable_thinking": False}
    pairs = Pairs(*([Chat(question, {"enable_thinking": False})] for question in QUESTIONS), [("Yes", "No")])
    expected_ids = [tokenizer.apply_chat_template(question, **options)["input_ids"] for question in QUESTIONS]
    assert get_tokens(model, pairs, protocol) == expected_ids
    texts = [tokenizer.apply_chat_template(question, tokenize=False, **options) for question in QUESTIONS]
    margins = [compute_margin(reference, tokenizer, f"{text}Yes", f"{text}No") for text in texts]
    assert get_scores(model, pairs, protocol=protocol)[:, 0] == pytest.approx(margins, abs=1e-3)


@pytest.mark.parametrize("prefill", ["Answer:", "Answer: "])
@pytest.mark.parametrize("template", ["qwen", "gemma"])
def test_prefill_is_joined_after_the_template(directories, template, prefill):
    model, reference, tokenizer = load_chat_model(directories["llama"], TEMPLATES[template])
    chats = [[*question, {"role": "assistant", "content": prefill}] for question in QUESTIONS]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, continue_final_message=True) for chat in chats]
    margins = [compute_margin(reference, tokenizer, f"{text.rstrip()} Yes", f"{text.rstrip()} No") for text in texts]
    assert get_scores(model, Pairs(chats[:1], chats[1:], [("Yes", "No")]))[:, 0] == pytest.approx(margins, abs=1e-3)


@pytest.mark.parametrize("space", ["", " "])
def test_answer_is_spaced_as_the_template_spaces_a_reply(directories, space):
    template = (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% else %}{{ 'SPACE' + m.content }}</s>{% endif %}{% endfor %}"
    ).replace("SPACE", space)
    model = load_chat_model(directories["llama"], template)[0]
    report = tlloc.tokenize(model, Pairs(QUESTIONS[:1], QUESTIONS[1:], [("Yes", "No")]))
    assert "".join(report.right[0]) == f"{space}Yes"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "26 Jul 2024|Friday, July 26, 2024"),
        ({"date": "2025-03-04"}, "04 Mar 2025|Tuesday, March 4, 2025"),
        ({"date_string": "today"}, "today|Friday, July 26, 2024"),
    ],
)
def test_template_date_is_fixed_unless_overridden(directories, options, expected):
    template = TEMPLATES["llama"].replace("{{ date_string }}", "{{ date_string }}|{{ strftime_now('%A, %B %-d, %Y') }}")
    model = load_chat_model(directories["llama"], template)[0]
    assert (
        ModelContext(model, tlloc.DEFAULT)
        .tokenizer.render_chat(Chat(QUESTIONS[0], options))
        .startswith(f"<s>Date: {expected}\n")
    )


def test_swapped_and_exported_prompts_still_lose_a_trailing_space(model, tmp_path):
    pairs = Pairs([f"{GOOD} "], [f"{BAD} "], [("are", "is")])
    expected = get_scores(model, Pairs([GOOD], [BAD], [("are", "is")]), metric="probability_difference")
    pairs.to_csv(tmp_path / "pairs.csv")
    exported = tlloc.read_pairs(tmp_path / "pairs.csv")
    np.testing.assert_allclose(get_scores(model, exported, metric="probability_difference"), expected, rtol=1e-4)
    swapped = pairs.swapped(np.array([0]))
    np.testing.assert_allclose(get_scores(model, swapped, metric="probability_difference")[::-1], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("pairs", "is_outdated"),
    [
        (Pairs([f"{GOOD} "], [BAD]), False),
        (Pairs([GOOD], ["The key to cabinet 2"], [("are", "is")]), False),
        (Pairs([f"{GOOD} "], [BAD], [("are", "is")], exact_answers=True), False),
        (Pairs([GOOD], [f"{BAD} "], [("are", "is")]), True),
        (Pairs(["Voici le"], ["Voici l'"], [("arbre", "eau")]), True),
        (Pairs(QUESTIONS[:1], QUESTIONS[1:]), True),
    ],
)
def test_only_study_parts_whose_tokens_changed_are_outdated(pairs, is_outdated):
    method = tasks.Method("default", "resid", "t", 0)
    task = tasks.Task(SimpleNamespace(version=1), method, "benchmark", "phenomenon", {"phenomenon": pairs}, ())
    assert (task._version(tasks.Part("accuracy", "accuracy", {})) > 1) == is_outdated


def test_trailing_space_does_not_change_generation(model):
    assert tlloc.generate(model, f"{GOOD} ", 4) == tlloc.generate(model, GOOD, 4)
    assert tlloc.next_tokens(model, f"{GOOD} ") == tlloc.next_tokens(model, GOOD)


def test_first_token_of_a_chat_is_not_edited(directories):
    model = load_chat_model(directories["qwen2"], TEMPLATES["qwen"])[0]
    pairs = Pairs(QUESTIONS[:1], QUESTIONS[1:], [("Yes", "No")])
    default, from_second, from_first = (
        tlloc.steer(model, pairs, "L0.N1", add=5.0, positions=positions, metric="kl").ablated.good
        for positions in (None, slice(1, None), slice(0, None))
    )
    assert default == pytest.approx(from_second, rel=1e-4)
    assert default != pytest.approx(from_first, rel=1e-4)


def test_chat_options_are_saved_and_identify_pairs(directories, tmp_path):
    model = load_chat_model(directories["qwen2"], TEMPLATES["qwen"])[0]
    without_options, empty, with_options = (
        Pairs([Chat(QUESTIONS[0], options)], QUESTIONS[1:], [("Yes", "No")])
        for options in (None, {}, {"enable_thinking": False})
    )
    assert without_options.digest == empty.digest != with_options.digest
    tlloc.score(model, with_options).save(tmp_path / "scores.safetensors")
    assert tlloc.load(tmp_path / "scores.safetensors").pairs.good[0].options == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("Hello", None, "messages is"),
        (QUESTIONS[0], {"truncation": True}, "'truncation'"),
        (QUESTIONS[0], {"date": "tomorrow"}, "tomorrow"),
        (QUESTIONS[0], {"tools": [len]}, "JSON values"),
    ],
)
def test_invalid_chat_is_refused(messages, options, message):
    with pytest.raises(tlloc.InputError, match=message):
        Chat(messages, options)


@pytest.mark.real
def test_trailing_space_keeps_the_probability_gap_of_gpt2():
    pairs = Pairs([f"{GOOD} ", GOOD], [BAD, f"{BAD} "], [("are", "is")] * 2)
    scores = tlloc.score(tlloc.load_model("gpt2"), pairs, metric="probability_difference")
    reference, tokenizer = hf.AutoModelForCausalLM.from_pretrained("gpt2"), hf.AutoTokenizer.from_pretrained("gpt2")
    right_id, wrong_id = tokenizer(" are is").input_ids
    for prompt, values in ((GOOD, scores.good), (BAD, scores.bad)):
        ids = tokenizer(tokenizer.bos_token + prompt, return_tensors="pt").input_ids
        probabilities = reference(ids).logits[0, -1].softmax(-1).tolist()
        assert values == pytest.approx([probabilities[right_id] - probabilities[wrong_id]] * 2, abs=1e-4)


@pytest.mark.real
def test_smollm_chat_has_the_ids_of_its_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = hf.AutoTokenizer.from_pretrained(name).apply_chat_template(QUESTIONS, add_generation_prompt=True)
    assert get_tokens(tlloc.load_model(name), Pairs(QUESTIONS[:1], QUESTIONS[1:])) == expected["input_ids"]
