"""The number of device synchronizations is independent of the number of texts and batches."""

from torch.overrides import TorchFunctionMode
from workloads import for_each_function

import tlloc
from tlloc.engine import runner


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that would synchronize with a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in (
            "item",
            "tolist",
            "cpu",
            "unique",
            "nonzero",
            "equal",
            "__bool__",
            "__int__",
            "__float__",
        )
        return func(*args, **(kwargs or {}))


@for_each_function
def test_synchronization_count_does_not_grow_with_texts_or_batches(get_model_directory, function, pairs, monkeypatch):
    counts = []
    # A new model and separate warm-up pairs, so that neither counted call finds its mean fill in the cache.
    model = tlloc.load_model(get_model_directory("gpt2"))
    function(model, pairs[5:10])  # may pack the weights
    for subset, budget in ((pairs[:5], 100_000), (pairs, 32)):
        monkeypatch.setattr(runner, "get_batch_token_budget", lambda adapter, budget=budget: budget)
        with SynchronizationCounter() as counter:
            function(model, subset)
        counts.append(counter.count)
    assert 0 < counts[1] <= counts[0]
