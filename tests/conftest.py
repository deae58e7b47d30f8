import gc
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"  # before tqdm is imported

import pytest
from hypothesis import HealthCheck, settings

import tlloc

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# garbage collection of the model libraries' objects takes 10% of some tests' time
gc.set_threshold(100_000)

HAS_HOOKED = version("transformer-lens").startswith("3.")


def pytest_generate_tests(metafunc):
    if "any_model" in metafunc.fixturenames:
        from samples import MODELS  # imports torch, which many test modules do not need

        metafunc.parametrize("any_model", MODELS, indirect=True)


def pytest_collection_modifyitems(items):
    # Pretrained models run first, so that no worker ends with a long test.
    items.sort(key=lambda item: not item.get_closest_marker("real"))
    for item in items:
        if item.get_closest_marker("hooked") and not HAS_HOOKED:
            item.add_marker(pytest.mark.skip(reason="needs TransformerLens 3"))


@pytest.fixture(scope="session")
def get_model_directory(tmp_path_factory):
    import tiny

    return cache(lambda family, seed=0: tiny.save_model(family, tmp_path_factory.mktemp(family), seed))


@pytest.fixture(scope="session")
def load(get_model_directory):
    """Return a function that loads a tiny model, on a GPU if there is one.

    Tests share the models and must not modify them.
    """
    return cache(lambda family, hooked=False: tlloc.load_model(get_model_directory(family), hooked=hooked))


@pytest.fixture(scope="session")
def get_reference_model(get_model_directory):
    from reference_model import ReferenceModel

    @cache
    def load_reference_model(family):
        reference_model = ReferenceModel(get_model_directory(family))
        reference_model.read_features = cache(reference_model.read_features)  # many tests read the same sentences
        return reference_model

    return load_reference_model


@pytest.fixture(params=[pytest.param(False, id="bridge"), pytest.param(True, id="hooked", marks=pytest.mark.hooked)])
def hooked(request):
    return request.param


@pytest.fixture
def model(load, hooked):
    """A tiny GPT-2, as each TransformerLens class."""
    return load("gpt2", hooked)


@pytest.fixture
def fresh(get_model_directory, hooked):
    """A tiny GPT-2 that the test may modify."""
    return tlloc.load_model(get_model_directory("gpt2"), hooked=hooked)


@pytest.fixture(scope="session")
def pairs():
    return tlloc.load_benchmark("sample")["subject_verb_simple"][:40]


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("TLLOC_DATA"):
        pytest.skip("needs the benchmarks' files in $TLLOC_DATA")
    return Path(os.environ["TLLOC_DATA"])


@pytest.fixture
def any_model(request, load):
    """A tiny model of each family, parametrized by `pytest_generate_tests`."""
    return load(*request.param)
