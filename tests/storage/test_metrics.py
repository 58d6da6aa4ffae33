"""The one reader of metrics.jsonl."""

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
