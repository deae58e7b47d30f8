"""The interactive explorer.

1. The page (`static`) holds a `view`, the state of its controls. It requests the `panels` that a change invalidates.
2. The `widget` responds from a `session`, which calls the public functions and caches their results.
3. Work that needs the model runs on a worker thread, which shares `model_lock` with the notebook's cells.
"""
