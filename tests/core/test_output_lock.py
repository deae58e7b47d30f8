"""Commands that share an output directory."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

import tlloc
from tlloc.cli import app
from tlloc.core.output import OutputDirectory

# Writes first.txt under the lock, and holds the lock until its standard input is closed.
LOCK_HOLDER = """
import sys
from pathlib import Path
from tlloc.core.output import OutputDirectory

with OutputDirectory(Path(sys.argv[1]), ["first.txt"], lambda directory: {}).lock() as output:
    output.write("first.txt", lambda file: file.write_text("first"))
    print("locked", flush=True)
    sys.stdin.read()
"""


def make_output(path, *names):
    return OutputDirectory(path, names, lambda directory: {})


def write_file(output, name):
    with output.lock():
        output.write(name, lambda file: file.write_text("second"))


@pytest.fixture
def lock_holder(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        yield process


@pytest.mark.parametrize("command", ["localize", "circuit"])
def test_command_refuses_a_locked_directory_before_loading_the_model(lock_holder, tmp_path, command):
    result = CliRunner().invoke(app, [command, "--model", "./never-loaded", "--out", str(tmp_path)])
    assert isinstance(result.exception, tlloc.InputError)
    assert f"{tmp_path} is locked by another tlloc command" in str(result.exception)


def test_study_refuses_a_locked_directory(lock_holder, tmp_path):
    with pytest.raises(tlloc.InputError, match="is locked"):
        tlloc.run_study({"models": ["./never-loaded"]}, tmp_path)


@pytest.mark.parametrize("is_killed", [False, True])
def test_lock_is_released_when_its_process_ends(lock_holder, tmp_path, is_killed):
    second = make_output(tmp_path, "second.txt")
    with pytest.raises(tlloc.InputError, match="is locked"):
        write_file(second, "second.txt")
    if is_killed:
        lock_holder.kill()
    else:
        lock_holder.stdin.close()
    assert bool(lock_holder.wait(timeout=30)) == is_killed
    write_file(second, "second.txt")
    write_file(make_output(tmp_path, "first.txt", "second.txt"), "first.txt")  # both files are in the manifest
    assert (tmp_path / "first.txt").read_text() == "second"


def test_manifest_keeps_entries_written_between_the_check_and_the_lock(tmp_path):
    second = make_output(tmp_path, "second.txt")
    second.check_conflicts()
    write_file(make_output(tmp_path, "first.txt"), "first.txt")
    write_file(second, "second.txt")
    assert [line.split()[-1] for line in (tmp_path / ".tlloc-files").read_text().splitlines()].count("first.txt") == 1


def test_lock_is_released_after_an_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt), make_output(tmp_path).lock():
        raise KeyboardInterrupt
    write_file(make_output(tmp_path, "second.txt"), "second.txt")
    assert (tmp_path / "second.txt").exists()
