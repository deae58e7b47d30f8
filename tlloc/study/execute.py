"""Runs tasks locally or on Dask workers, and stores each result as it arrives."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

from tqdm import tqdm

from tlloc.core.errors import InputError, format_missing_extra_message
from tlloc.study.result import StudyFailure
from tlloc.study.store import Store
from tlloc.study.task_runner import make_failure, run_task, run_task_on_worker, unload_model
from tlloc.study.tasks import Part, Task

_Outcomes = Generator[tuple[Task, Iterable[tuple[Part, object]]]]

_PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining{postfix}"
_CONNECT_TIMEOUT_SECONDS = 10


def execute_tasks(tasks: Sequence[Task], store: Store, scheduler: Any) -> list[StudyFailure]:
    """Run `tasks`, and return the failures in task order. Failures are not stored, so the next run retries them."""
    failures: dict[int, list[StudyFailure]] = {id(task): [] for task in tasks}
    total = sum(task.cost for task in tasks)
    with (
        closing(_run_locally(tasks) if scheduler is None else _run_on_cluster(tasks, scheduler)) as outcomes,
        tqdm(total=total, desc="Study", bar_format=_PROGRESS_FORMAT, smoothing=0.05, leave=False) as progress,
    ):
        for index, (task, parts) in enumerate(outcomes):
            progress.set_postfix_str(f"task {index + 1} of {len(tasks)}: {task.spec.label}, {task.phenomenon}")
            for part, outcome in parts:
                if isinstance(outcome, StudyFailure):
                    failures[id(task)].append(outcome)
                else:
                    store.put(task.compute_key(part), outcome)
            progress.update(min(task.cost, total - progress.n))
    return [task_failure for task_failures in failures.values() for task_failure in task_failures]


def _run_locally(tasks: Sequence[Task]) -> _Outcomes:
    try:
        yield from ((task, run_task(task)) for task in tasks)
    finally:
        unload_model()


def _run_on_cluster(tasks: Sequence[Task], scheduler: Any) -> _Outcomes:
    """Run `tasks` on Dask. Results return through `scheduler`, so workers need no access to the study directory."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError(format_missing_extra_message("A Dask scheduler", "distributed")) from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}. Check the address, and that it runs.") from error
    with client:
        # Priorities follow the task order, to minimize model reloads on each worker.
        pending = {
            client.submit(run_task_on_worker, task, pure=False, priority=-index): task
            for index, task in enumerate(tasks)
        }
        for future in as_completed(pending, loop=client.loop):
            task = pending.pop(future)
            try:
                parts = future.result()
            except Exception as error:  # such as a task that crashes every worker that runs it
                parts = [(part, make_failure(task, part, error)) for part in task.parts]
            future.release()
            yield task, parts
