"""`Pairs.save` and `Pairs.to_csv`, read back."""

import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tlloc
from tlloc import Chat, InputError, Pairs, read_pairs

LOOKALIKES = ["good", "bad", "*It are", "['a', 'b']", '[{"role": "user", "content": "a"}]', '{"answers": [1]}', "4881"]
fragments = st.text(" \n\t\rab7=-'\"*,;[{好\xa0e\u0301", max_size=5)
strings = (
    st.sampled_from(["The keys", "The key", "are", "is"]) | st.sampled_from(LOOKALIKES) | fragments.filter(str.strip)
)
messages = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": strings})
chat_options = st.sampled_from([{}, {"enable_thinking": False}, {"date": "2025-01-31", "documents": [{"a": None}]}])
chats = st.builds(Chat, st.lists(messages, min_size=1, max_size=2), chat_options)
regions = st.fixed_dictionaries({"": fragments, "subject": strings, "adverb": fragments})
answer_members = strings | st.integers(0, 5000)
answers = answer_members | st.lists(answer_members, min_size=1, max_size=3)
metadata_names = st.sampled_from(["topic", "item", "correct", "wrong", "text", "ending", "answer", "grammatical"])


@st.composite
def generate_pairs(draw, metadata_values):
    paired = draw(st.booleans())
    good_count = draw(st.integers(1, 3))
    bad_count = good_count if paired else draw(st.integers(1, 3))
    texts = draw(st.sampled_from([strings, strings | chats, regions]))

    def draw_list(elements, size):
        return draw(st.lists(elements, min_size=size, max_size=size))

    row_count = good_count if paired else good_count + bad_count
    try:
        return (Pairs.from_regions if texts is regions else Pairs)(
            draw_list(texts, good_count),
            draw_list(texts, bad_count),
            draw_list(st.tuples(answers, answers), good_count) if paired and draw(st.booleans()) else None,
            metadata={
                name: draw_list(metadata_values, row_count) for name in draw(st.lists(metadata_names, max_size=2))
            },
            name=draw(fragments),
            paired=paired,
            exact_answers=draw(st.booleans()),
        )
    except InputError:  # overlapping or blank answers
        assume(False)


def get_contents(pairs):
    """Return everything but the name, since `==` ignores regions, metadata and the difference of chats and strings."""
    texts = [(type(text), str(text), getattr(text, "__dict__", None)) for text in pairs.good + pairs.bad]
    return texts, len(pairs.good), pairs.answers, pairs.layouts, pairs.paired, pairs.exact_answers, pairs.metadata


@settings(max_examples=150)
@given(generate_pairs(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | fragments))
def test_save_round_trip(tmp_path, pairs):
    pairs.save(tmp_path / "pairs.safetensors")
    loaded = tlloc.load(tmp_path / "pairs.safetensors")
    assert (get_contents(loaded), loaded.name) == (get_contents(pairs), pairs.name)


@settings(max_examples=300)
@given(generate_pairs(st.sampled_from(["singular", "plural", "a long note about this pair"])))
def test_csv_round_trip(tmp_path, pairs):
    pairs.to_csv(tmp_path / "pairs.csv")
    assert get_contents(read_pairs(tmp_path / "pairs.csv")) == get_contents(pairs)


def test_csv_round_trip_of_the_sample_benchmark(tmp_path):
    for pairs in tlloc.load_benchmark("sample").values():
        pairs.to_csv(tmp_path / "pairs.csv")
        assert get_contents(read_pairs(tmp_path / "pairs.csv"))[:-1] == get_contents(pairs)[:-1]


def test_edited_text_with_outdated_regions_is_refused(tmp_path):
    path = tmp_path / "pairs.csv"
    Pairs.from_regions([{"det": "The", "noun": " keys"}], [{"det": "The", "noun": " key"}], [("are", "is")]).to_csv(
        path
    )
    assert read_pairs(path, answers=("wrong_answer", "right_answer")).regions == ("det", "noun")
    pd.read_csv(path).assign(good="The cups").to_csv(path, index=False)
    with pytest.raises(InputError, match=r"row 2: the regions in column 'good_regions' do not join"):
        read_pairs(path)
