"""Prevents the explorer from using the model while a notebook cell runs, since either may have hooks on it."""

import ast
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakMethod

lazy from IPython.core.error import InputRejected

MODEL_LOCK = threading.RLock()

_post_cell_callbacks: list[WeakMethod] = []
_in_cell = _interrupted = False


class _InterruptedCellRejecter(ast.NodeTransformer):
    """Rejects an interrupted cell. IPython suppresses an interrupt in its callbacks, and would otherwise run it."""

    def visit(self, node: ast.AST) -> ast.AST:
        global _interrupted
        if _interrupted:
            _interrupted = False
            raise InputRejected("Interrupted while waiting for the explorer, so this cell did not run.")
        return node


def register_cell_lock(after_each: Callable[[], None]) -> None:
    """Make every cell hold `MODEL_LOCK`. The method `after_each` is weakly referenced, and called after each cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    if not _post_cell_callbacks:
        shell.events.register("pre_run_cell", _acquire_for_cell)
        shell.events.register("post_run_cell", _release_after_cell)
        shell.ast_transformers.append(_InterruptedCellRejecter())
    _post_cell_callbacks.append(WeakMethod(after_each))
    if threading.current_thread() is threading.main_thread():
        _acquire_for_cell()  # for the rest of this cell


def _acquire_for_cell(info: object = None) -> None:
    global _in_cell, _interrupted
    _interrupted = False
    if not _in_cell:
        try:
            MODEL_LOCK.acquire()
            _in_cell = True
        except KeyboardInterrupt:
            _in_cell, _interrupted = False, True
            with suppress(RuntimeError):  # the interrupt may have arrived just after the lock was acquired
                MODEL_LOCK.release()


def _release_after_cell(result: object = None) -> None:
    global _in_cell
    if _in_cell:
        try:
            for method in filter(None, (reference() for reference in _post_cell_callbacks)):
                method()
        finally:
            _in_cell = False
            MODEL_LOCK.release()
