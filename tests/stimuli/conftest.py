"""Fixtures for the tests of the readers."""

import pytest


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, contents, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents.encode(encoding))
        return path

    return write_file
