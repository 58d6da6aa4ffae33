"""The one reader of metrics.jsonl."""

import json

import pytest

from maxtrn.storage.metrics import read_metrics


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("last", "rows"), [('{"step": 9, "lo', []), ('{"step": 9}', [{"step": 9}])])
def test_damaged_lines_are_reported_and_a_cut_last_line_is_not(tmp_path, encoding, last, rows):
    lines = [
        '{"step": 1, "loss": null}',
        "",
        "[1]",
        '{"step": true}',
        "x" * 2**21,
        '{"step": 2.0}',
        '{"loss": 1}',
        last,
    ]
    path = tmp_path / "metrics.jsonl"
    path.write_text("\n".join(lines), encoding)
    damaged = []
    assert list(read_metrics(path, damaged.append)) == [{"step": 1, "loss": None}, {"step": 2}, *rows]
    assert damaged == [3, 4, 5, 7]


def test_a_row_that_is_nested_too_deeply_to_write_again_is_damage(tmp_path):
    wide = {"step": 3, "lists": [[0]] * 99}
    lines = [f'{{"step": 1, "x": {"[" * depth}{"]" * depth}}}' for depth in (700, 100_000)]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": null}', json.dumps(wide)]))
    damaged = []
    assert list(read_metrics(tmp_path / "metrics.jsonl", damaged.append)) == [wide] and damaged == [1, 2, 3]
