"""Error messages of failed writes."""

import pytest
from directory_contents import create_user_files

import tlloc


def test_failed_write_names_its_path_and_its_cause(pairs, tmp_path):
    create_user_files(tmp_path, "file", "directory/other")
    for path, cause in (
        (tmp_path / "file/p.csv", "file is a file, not a directory"),
        (tmp_path / "directory", "Is a directory"),
    ):
        for write in (pairs.to_csv, tlloc.Units("L0.H0").save):
            with pytest.raises(OSError, match=rf"Cannot write to {path} \(.*{cause}"):
                write(path)
