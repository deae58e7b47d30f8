"""Configuration fragments and a table reader for the tests of studies."""

from pathlib import Path

MARKUP = "<b>x</b> $a$ </script>"
PHENOMENA = {
    "subject_verb_simple": "subject-verb agreement",
    "subject_verb_across_phrase": "subject-verb agreement",
    "anaphor_number": "anaphor agreement",
    "negative_polarity": "polarity",
    "transitivity": "=arguments",
    "noun_swap": "lexical_control",
}
MINIMAL_OPTIONS = {"percent": 10, "percents": [5], "folds": [2], "sublayers": False, "ablation": {"fills": []}}
NO_CONTROLS = {"confounds": [], "untrained": False, "specificity": [], "dose": False, "certainty": False}


def read_tables(directory):
    return {file.name: file.read_bytes() for file in sorted((Path(directory) / "tables").glob("*.csv"))}
