"""The command line. Commands import the library when they run, so that --help is fast."""

import gc
import io
import sys
import warnings

import typer

from tlloc.cli.benchmarks import run_benchmarks_command
from tlloc.cli.circuit import run_circuit_command
from tlloc.cli.localize import run_localize_command
from tlloc.cli.study import run_study_command
from tlloc.core.errors import InputError

app = typer.Typer(
    help="Find the units that a language model recruits for a task, and test whether they cause the behaviour.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("localize")(run_localize_command)
app.command("circuit")(run_circuit_command)
app.command("study")(run_study_command)
app.command("benchmarks")(run_benchmarks_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack the stimuli's characters
    # Importing the model libraries allocates a million objects; garbage collection meanwhile would take over a second.
    gc.set_threshold(100_000)
    warnings.formatwarning = lambda message, *args, **kwargs: f"Warning: {message}\n"
    try:
        app(prog_name="tlloc")
    except (InputError, MemoryError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
