"""One reentrant lock for each model. A pass patches the model's modules, so two threads must not overlap."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from weakref import WeakKeyDictionary

# A thread that an `ablating` block waits for could never acquire the lock, so the wait for a block is bounded.
_BLOCK_TIMEOUT_SECONDS = 10


@dataclass
class _ModelLock:
    lock: threading.RLock = field(default_factory=threading.RLock)
    is_in_user_block: bool = False


_LOCKS: WeakKeyDictionary[object, _ModelLock] = WeakKeyDictionary()


@contextmanager
def lock_model(model: object, *, is_user_block: bool = False) -> Iterator[None]:
    """Hold the lock of `model`. `is_user_block` says that the user's code runs meanwhile, as in `ablating`."""
    try:
        state = _LOCKS.setdefault(model, _ModelLock())
    except TypeError:  # not a model, which the caller reports
        state = _ModelLock()
    while not state.lock.acquire(timeout=_BLOCK_TIMEOUT_SECONDS):
        if state.is_in_user_block:
            raise TimeoutError(
                f"Another thread has held this model in an ablating or steering block for {_BLOCK_TIMEOUT_SECONDS} s. "
                "Open the block in the thread that runs the model, or load one model for each thread."
            )
    was_in_user_block = state.is_in_user_block
    try:
        state.is_in_user_block = was_in_user_block or is_user_block
        yield
    finally:
        state.is_in_user_block = was_in_user_block
        state.lock.release()


def locks_model[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` hold the lock of its argument `model` or, for a method, of the attribute `_model`."""

    @wraps(function)
    def call_locked(*args: P.args, **kwargs: P.kwargs) -> R:
        first_argument = kwargs.get("model", args[0] if args else None)
        with lock_model(getattr(first_argument, "__dict__", {}).get("_model", first_argument)):
            return function(*args, **kwargs)

    return call_locked
