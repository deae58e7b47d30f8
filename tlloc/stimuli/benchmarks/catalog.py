"""The benchmarks that load by name. Their files and categories are listed in published.json."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tlloc.stimuli.benchmarks import contents, sample
from tlloc.stimuli.benchmarks.benchmark import BenchmarkInfo, Phenomenon
from tlloc.stimuli.benchmarks.causalgym import iter_causalgym_phenomena
from tlloc.stimuli.benchmarks.downloads import HubConfigs, HubFiles, PinnedFiles, Remote


@dataclass(frozen=True)
class Declaration:
    about: BenchmarkInfo
    phenomena: Callable[..., Iterable[Phenomenon]]  # called with the files, the categories and any options
    remote: Remote | None = None
    directory: str | None = None  # under $TLLOC_DATA, if that is not the benchmark's name


def _make_github_remote(repository: str, commit: str, directory: str = "") -> PinnedFiles:
    return PinnedFiles(f"https://raw.githubusercontent.com/{repository}/{commit}/{directory}")


_PAPER_CITATION = "Kryvosheieva, de Varda, Fedorenko and Tuckute (2025), arXiv 2512.03676"

_MULTIBLIMP = BenchmarkInfo(
    "multiblimp",
    "Subject agreement in 101 languages",
    "mul",
    "Jumelet, Weissweiler and Bisazza (2025)",
    "CC BY 4.0 (as reported by others)",
    agreement=("SV-#", "SV-P", "SV-G", "SP-#", "SP-P", "SP-G"),
)
_LINZEN = BenchmarkInfo(
    "linzen",
    "Subject-verb agreement in Wikipedia sentences",
    "eng",
    "Linzen, Dupoux and Goldberg (2016); layouts by Gulordava et al. (2018) and Goldberg (2019)",
    "CC BY-NC 4.0 (Gulordava et al.'s subset); Apache 2.0 (Goldberg's repository)",
)

_DECLARATIONS = [
    Declaration(
        BenchmarkInfo(
            "sample", "Built in: agreement, other syntax and controls", "eng", "Model-written for tlloc", "MIT"
        ),
        lambda files, categories: sample.iter_sample_phenomena(),
    ),
    Declaration(
        BenchmarkInfo(
            "blimp",
            "67 phenomena of English",
            "eng",
            "Warstadt, Parrish, Liu, Mohananey, Peng, Wang and Bowman (2020)",
            "CC BY 4.0",
        ),
        contents.iter_file_phenomena,
        HubConfigs("nyu-mll/blimp", "877fba0801ffb7cbd8c39c1ff314a46f053f6036"),
    ),
    Declaration(
        BenchmarkInfo(
            "rublimp",
            "45 phenomena of Russian",
            "rus",
            "Taktasheva, Bazhukov, Koncha, Fenogenova, Artemova and Mikhailov (2024)",
            "Apache 2.0; corpus sentences stay their authors' copyright",
        ),
        contents.iter_file_phenomena,
        HubConfigs("RussianNLP/rublimp"),
    ),
    Declaration(
        BenchmarkInfo(
            "sling",
            "32 phenomena of Chinese (54 in all)",
            "cmn",
            "Song, Krishna, Bhatt and Iyyer (2022); reflexives by Xiulin Yang (2025)",
            "MIT",
            agreement=("anaphor_gender", "anaphor_number"),
        ),
        contents.iter_sling_phenomena,
        _make_github_remote("Yixiao-Song/SLING_Data_Code", "5a7f791fbb9db6d2fee66e128fe89c80ac1f993b", "SLING_Data/"),
    ),
    Declaration(
        _MULTIBLIMP,
        contents.iter_multiblimp_phenomena,
        HubFiles("jumelet/multiblimp", "de923efa8d2483d6b13364ee68e65308e990a991"),
    ),
    Declaration(
        BenchmarkInfo(
            "syntaxgym",
            "Agreement and filler-gap; any two conditions of 34 suites",
            "eng",
            "Hu, Gauthier, Qian, Wilcox and Levy (2020)",
            "MIT",
        ),
        contents.iter_syntaxgym_phenomena,
        _make_github_remote(
            "cpllab/syntactic-generalization", "43f1f86b746254406dafc89bd17b9d4976607ef6", "test_suites/json/"
        ),
    ),
    Declaration(
        BenchmarkInfo(
            "causalgym", "29 tasks of prompts with regions", "eng", "Arora, Jurafsky and Potts (2024)", "None stated"
        ),
        iter_causalgym_phenomena,
        HubFiles("aryaman/causalgym"),
    ),
    Declaration(
        _LINZEN,
        contents.iter_linzen_phenomena,
        _make_github_remote("yoavg/bert-syntax", "a9fa1ac82b47c97590b2ebde6a0c130fde1822eb"),
    ),
    Declaration(
        BenchmarkInfo(
            "gulordava",
            "Long-distance agreement in real and nonsense sentences",
            "mul",
            "Gulordava, Bojanowski, Grave, Linzen and Baroni (2018)",
            "CC BY-NC 4.0",
        ),
        contents.iter_gulordava_phenomena,
        _make_github_remote(
            "facebookresearch/colorlessgreenRNNs", "dbffbf0f2ef86c50bac204d7a2292862e1c6036f", "data/agreement/"
        ),
    ),
    Declaration(
        BenchmarkInfo(
            "langloc",
            "Sentences against nonwords (unpaired)",
            "eng",
            "Fedorenko et al. (2010)",
            "None stated for the stimuli; their repository is MIT",
        ),
        contents.iter_language_localizer_phenomena,
        _make_github_remote(
            "brain-score/language",
            "0e0bb4a2d8df5d3c30fe26ec4528f27a188e1cdc",
            "brainscore_language/data/fedorenko2010_localization/",
        ),
    ),
    Declaration(
        BenchmarkInfo(
            "lexical-control", "BLiMP sentences with a noun or a verb swapped", "eng", _PAPER_CITATION, "None stated"
        ),
        contents.iter_lexical_control_phenomena,
        _make_github_remote(
            "dariakryvosheieva/syntax-units", "1e0df39e2cd601ff380939fa50db721608e2ea4d", "benchmarks/processed/"
        ),
        directory="paper-stimuli",
    ),
]

CATALOG = {declaration.about.name: declaration for declaration in _DECLARATIONS}


def find_declaration(name: str) -> Declaration | None:
    """Find a benchmark's declaration, also for a local copy such as "linzen-converted-to-lgd"."""
    original, separator, _ = name.partition("-converted-")
    if separator and original in CATALOG:
        return Declaration(replace(CATALOG[original].about, name=name), CATALOG[original].phenomena)
    return CATALOG.get(name)
