"""A storable class or field can be renamed in Python without changing the file format."""

import json
from dataclasses import dataclass

import pytest
from safetensors import safe_open

from tlloc.core import storage


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(storage, "_CLASSES_BY_STORED_NAME", {})
    monkeypatch.setattr(storage, "_SCHEMAS", {})


def define_original_class():
    @storage.storable
    @dataclass
    class Original:
        message: str
        old_index: int

    return Original


def define_renamed_class():
    @storage.storable(stored_name="Original", field_names={"index": "old_index"})
    @dataclass
    class Renamed:
        message: str
        index: int

    return Renamed


def read_header_and_document(path):
    with safe_open(path, framework="numpy") as file:
        return file.metadata(), json.loads(file.get_tensor("document").tobytes())


def test_file_written_before_a_rename_loads_as_the_renamed_class(tmp_path):
    storage.write(define_original_class()("text", 3), tmp_path / "original", {})
    renamed_class = define_renamed_class()
    assert storage.read(tmp_path / "original") == renamed_class("text", 3)


def test_renamed_class_writes_the_same_header_and_document(tmp_path):
    storage.write(define_original_class()("text", 3), tmp_path / "original", {})
    storage.write(define_renamed_class()("text", 3), tmp_path / "renamed", {})
    assert read_header_and_document(tmp_path / "renamed") == read_header_and_document(tmp_path / "original")


def test_field_names_must_refer_to_existing_fields():
    with pytest.raises(TypeError, match=r"not fields of Original: \['missing'\]"):
        storage.storable(field_names={"missing": "old_index"})(define_original_class())
