"""Fixtures that run the command line in this process."""

import sys

import pytest

from tlloc.cli import main


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["tlloc", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capsys.readouterr()

    return run_cli


@pytest.fixture
def run_localize(run_cli, get_model_directory):
    return lambda *arguments: run_cli("localize", "--model", get_model_directory("gpt2"), "--percent", 10, *arguments)
