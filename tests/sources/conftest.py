import pytest

from birchdb.sources.text import delimited, json_lines


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a file of a few hundred rows span many blocks."""
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 200)
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 200)
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 200)
