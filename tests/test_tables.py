import pytest

from maxtrn.tables import format_table


def test_columns_are_aligned_and_the_last_letter_repeats():
    rows = [("", "estimate", "XLA"), ("state", "1 GiB", "12 GiB"), ("traffic", "", "")]
    lines = [f"  {name:<7}   {ours:>8}   {theirs:>6}".rstrip() for name, ours, theirs in rows]
    assert format_table(rows, align="lr", indent=2, gap=3) == "\n".join(lines)
    assert format_table([("1", "best"), ("10", "x")], align="rl") == " 1  best\n10  x"


def test_wide_characters_take_two_columns():
    assert format_table([("日本", "a"), ("abcde", "b")]) == "日本   a\nabcde  b"


def test_no_rows_give_no_text():
    assert format_table([]) == ""


@pytest.mark.parametrize("cell", ["[bold]x[/bold] [/]", ":smile: http://a.example 1.5", "word " * 2000 + "end"])
@pytest.mark.parametrize("terminal", ["dumb", "xterm-256color"])
def test_a_cell_is_printed_as_it_is_in_any_terminal(cell, terminal, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    assert format_table([(cell, "b")]) == f"{cell}  b"
