"""The ledger: a row for each trial, the best first, as JSON values, a table and a spreadsheet."""

import csv
import io
import re
import shlex
import statistics
from typing import Any

from maxtrn.tools.sweep.record import DONE, LEDGER, UNFINISHED, Record, Trial
from maxtrn.tools.sweep.scores import CONFIDENCE, Score, noise
from maxtrn.tools.sweep.space import overrides_of, text_of, value_in

Ledger = dict[str, Any]
BEST, WORSE, WITHIN_NOISE, ONE_SEED = "best", "worse", "within noise", "one seed cannot tell"
METHOD = f"Welch's t-test against the best trial, two-sided at {CONFIDENCE:.0%}, each comparison on its own"


def _row(record: Record, trial: Trial, score: Score) -> dict[str, Any]:
    scores, speeds = score.of_all(trial), Score("tokens_per_second").of_all(trial)
    failures = [run.status for run in trial.runs if run.failed]
    unfinished = [run.status for run in trial.runs if run.status == UNFINISHED]
    return {
        "trial": trial.number,
        "overrides": record.point(trial),
        "status": [*failures, *unfinished, DONE][0],
        "score": statistics.fmean(scores) if scores else None,
        "spread": statistics.stdev(scores) if len(scores) > 1 else None,
        "seeds": len(scores),
        **dict.fromkeys(("difference", "noise", "within_noise", "verdict")),
        "tokens_per_second": statistics.fmean(speeds) if speeds else None,
        "commit": " ".join(dict.fromkeys(commit for run in trial.runs for commit in run.commits)) or None,
        "runs": [
            {
                **{"seed": run.seed, "status": run.status, "score": score.of(run), "cause": run.cause},
                "run_dir": str(record.run_dir(trial, run.seed)),
            }
            for run in trial.runs
        ],
    }


def _warnings(record: Record, score: Score, rows: list[dict[str, Any]]) -> list[str]:
    def differ(*keys: str) -> list[str]:
        return [key for key in keys if len({str(value_in(trial.settings, key)) for trial in record.trials}) > 1]

    held_out = any(not value_in(trial.settings, "data.valid") for trial in record.trials)
    texts = differ("data.valid", *("data.train", "data.holdout", "data.holdout_max_tokens") * held_out)
    sizes: dict[str, set[int]] = {}  # Among the runs that differ in nothing that could change the model.
    for trial in record.trials:
        alike = str([value for key, value in record.point(trial).items() if not key.startswith("optimizer.")])
        sizes.setdefault(alike, set()).update(map(int, Score("parameters").of_all(trial)))
    lines = {
        "The runs picked models of different sizes. To compare at one, give the keys of train.pick values.": (
            any(len(found) > 1 for found in sizes.values())
        ),
        f"The trials differ in {', '.join(texts)}, so they were scored on different text. Give all one data.valid.": (
            texts and "val_" in score.name
        ),
        f"The trials differ in data.tokenizer, so their {score.name} is per token of different sizes. Use val_bpb.": (
            "loss" in score.name and differ("data.tokenizer")
        ),
        "The runs are of different commits.": len({part for row in rows for part in (row["commit"] or "").split()}) > 1,
    }
    return [line for line, holds in lines.items() if holds]


def ledger_of(record: Record, score: Score) -> Ledger:
    """A trial with a failed run ranks below those with none, as its mean is of its luckier seeds."""
    trials = {trial.number: trial for trial in record.trials if trial.runs}
    rows = [_row(record, trial, score) for trial in trials.values()]
    sign, sound = -1 if score.maximize else 1, (DONE, UNFINISHED)
    rows.sort(key=lambda row: (not row["seeds"], row["status"] not in sound, sign * (row["score"] or 0)))
    ranked = [row for row in rows if row["seeds"] and (row["status"] in sound or rows[0]["status"] not in sound)]
    for row in ranked[1:]:
        row["difference"] = row["score"] - ranked[0]["score"]
        row["noise"] = noise(*(score.of_all(trials[side["trial"]]) for side in (row, ranked[0])))
        row["within_noise"] = None if row["noise"] is None else abs(row["difference"]) <= row["noise"]
        row["verdict"] = {None: ONE_SEED, True: WITHIN_NOISE, False: WORSE}[row["within_noise"]]
    if ranked:
        ranked[0]["verdict"] = BEST
    return {
        "folder": str(record.folder),
        "metric": score.name,
        "direction": "maximize" if score.maximize else "minimize",
        "method": METHOD,
        "best": ranked[0]["trial"] if ranked else None,
        "warnings": _warnings(record, score, rows),
        "trials": rows,
    }


def figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return format(value, sign + (",.0f" if abs(value) >= 1000 else ".1e" if 0 < abs(value) < 1e-4 else ".4f"))


def _remark(row: dict[str, Any]) -> str:
    count = sum(run["status"] == row["status"] for run in row["runs"])
    status = "" if row["status"] == DONE else f"{count} {row['status']}" if count < len(row["runs"]) else row["status"]
    return ", ".join(filter(None, [row["verdict"], status]))


def as_table(ledger: Ledger) -> str:
    rows, metric = ledger["trials"], ledger["metric"]
    keys = list(rows[0]["overrides"]) if rows else []
    cells = [["trial", *keys, metric, "spread", "seeds", "tokens/s", "commit", "from best", ""]]
    for row in rows:
        gap = figure(row["difference"], "+") + ("" if row["noise"] is None else f" +/- {figure(row['noise'])}")
        cells.append(
            [
                str(row["trial"]),
                *(" ".join(text_of(key, value).splitlines()) for key, value in row["overrides"].items()),
                *(figure(row["score"]), figure(row["spread"]), str(row["seeds"])),
                "-" if row["tokens_per_second"] is None else f"{row['tokens_per_second']:,.0f}",
                re.sub(r"(?<=\w{7})\w+", "", row["commit"] or "-"),
                *(gap, _remark(row)),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([*map(str.rjust, line[:-1], widths), line[-1]]).rstrip() for line in cells]
    better = "higher" if ledger["direction"] == "maximize" else "lower"
    lines += ["", f"{metric} is the mean over seeds, and {better} is better. The spread is their standard deviation."]
    if any(row["noise"] is not None for row in rows):
        lines.append(f"A difference is within noise if its {CONFIDENCE:.0%} interval, by Welch's t-test, includes 0.")
    if any(row["verdict"] == ONE_SEED for row in rows):
        lines.append("One seed cannot tell a difference from noise. Run the command again with --seeds 3 to add two.")
    lines += [f"Warning: {warning}" for warning in ledger["warnings"]]
    for row in rows:
        lines += [f"Trial {row['trial']} {line}" for line in _causes(row)]
    if ledger["best"] and keys:
        lines.append(f"Best: {shlex.join(overrides_of(rows[0]['overrides']))}")
    return "\n".join([*lines, f"Ledger: {ledger['folder']}/{LEDGER}"])


def _causes(row: dict[str, Any]) -> list[str]:
    seeds: dict[tuple[str, str], list[str]] = {}
    for run in row["runs"]:
        if run["cause"]:
            seeds.setdefault((run["status"], run["cause"]), []).append(str(run["seed"]))
    return [f"{status} (seed {', '.join(found)}): {cause}" for (status, cause), found in seeds.items()]


def _cell(value: Any) -> Any:
    """Numbers stay numbers, and text that a spreadsheet would run as a formula gets the apostrophe that stops it."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) else value


def as_csv(ledger: Ledger) -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    rows, text = ledger["trials"], io.StringIO()
    keys = list(rows[0]["overrides"]) if rows else []
    names = ["score", "spread", "seeds", "difference", "noise", "verdict", "status", "tokens_per_second", "commit"]
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["trial", *keys, "metric", *names, "overrides", "cause"])
    for row in rows:
        point = row["overrides"]
        values = [value if type(value) in (int, float) else text_of(key, value) for key, value in point.items()]
        rest = [*(row[name] for name in names), shlex.join(overrides_of(point)), " ".join(_causes(row))]
        writer.writerow(map(_cell, [row["trial"], *values, ledger["metric"], *rest]))
    return text.getvalue().encode("utf-8-sig", "backslashreplace")
