"""GPT-2's scores by CORE's method, and our model for lm-evaluation-harness beside the harness's own. All in fp32.

    python benchmarks/tasks.py FOLDER published [--tasks A,B]
    python benchmarks/tasks.py FOLDER transformers [--tasks A,B] [--limit N]
    python benchmarks/tasks.py FOLDER rounding
    python benchmarks/tasks.py FOLDER harness [--limit N] [--rounds N]

FOLDER has CORE's lambada_openai.jsonl, piqa.jsonl, arc_easy.jsonl and arc_challenge.jsonl, and gsm8k_test.jsonl.
`published` scores whole tasks against nanochat's figures. `transformers` compares each row with a plain forward pass of
Transformers. `rounding` scores all of LAMBADA in Transformers, also with the output head in bf16, as nanochat has it.
`harness` gives the same requests to both models, in turns. The status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from peers import import_transformers

import maxtrn

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from task_cases import as_arc, local_task, plain_core

MODEL = "openai-community/gpt2"
PUBLISHED = {"lambada_openai": 32.3, "arc_challenge": 22.2, "arc_easy": 41.2, "piqa": 62.3}
TOLERANCE = 1e-3
SPEED_TARGET = 1.5


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def beside_published(arguments: argparse.Namespace) -> bool:
    model = maxtrn.load(MODEL)
    gaps = []
    for name in arguments.tasks.split(","):
        score = model.evaluate_tasks(arguments.folder / f"{name}.jsonl")["tasks"][name]
        gaps.append(abs(100 * score["accuracy"] - PUBLISHED[name]))
        figures = f"{100 * score['accuracy']:.2f} +- {100 * score['stderr']:.2f} on {score['rows']:,} rows"
        print(f"{name}: {figures}, and {PUBLISHED[name]} was published", flush=True)
    return max(gaps) <= 0.5


def beside_transformers(arguments: argparse.Namespace) -> bool:
    transformers = import_transformers()
    ours = maxtrn.load(MODEL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    agrees = True
    for name in arguments.tasks.split(","):
        path = arguments.folder / f"{name}.jsonl"
        answers: list[dict[str, Any]] = []
        score = ours.evaluate_tasks(path, limit=arguments.limit, on_answer=answers.append)["tasks"][name]
        expected = plain_core(theirs, tokenizer, read_rows(path), score["shots"], score["delimiter"], arguments.limit)
        pairs = list(zip(answers, expected, strict=True))
        same = sum(answer["correct"] == is_right for answer, (is_right, _) in pairs)
        gap = max(np.abs(np.subtract(answer["log_probabilities"], totals)).max() for answer, (_, totals) in pairs)
        print(f"{name}: {score['accuracy']:.1%}; {same} of {len(pairs)} verdicts agree; gap {gap:.1e}", flush=True)
        agrees &= same == len(pairs) and gap < TOLERANCE
    return agrees


def with_rounded_logits(arguments: argparse.Namespace) -> bool:
    import torch

    transformers = import_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = []
    for row in read_rows(arguments.folder / "lambada_openai.jsonl"):
        context = row["context"].strip()
        ids = [tokenizer.bos_token_id, *tokenizer.encode(f"{context} {row['continuation']}")]
        texts.append((torch.tensor(ids), 1 + len(tokenizer.encode(context))))
    texts.sort(key=lambda text: len(text[0]))
    table = model.lm_head.weight
    rounded_table = table.bfloat16().float()
    exact = rounded = 0
    for first in range(0, len(texts), 16):
        batch = texts[first : first + 16]
        padded = torch.nn.utils.rnn.pad_sequence([ids[:-1] for ids, _ in batch], batch_first=True)
        states = model.transformer(padded, use_cache=False).last_hidden_state
        inputs = torch.cat([own[start - 1 : len(ids) - 1] for own, (ids, start) in zip(states, batch, strict=True)])
        targets = [ids[start:] for ids, start in batch]
        counts = list(map(len, targets))
        exact += sum(map(torch.equal, (inputs @ table.T).argmax(-1).split(counts), targets))
        logits = (inputs.bfloat16().float() @ rounded_table.T).bfloat16()
        rounded += sum(map(torch.equal, logits.argmax(-1).split(counts), targets))
    print(f"LAMBADA: {exact / len(texts):.2%} in fp32, and {rounded / len(texts):.2%} with the head in bf16")
    return abs(100 * rounded / len(texts) - PUBLISHED["lambada_openai"]) <= 0.5


def requests_of(path: Path, shots: int, limit: int) -> list[Any]:
    from lm_eval.tasks import TaskManager

    (task,) = TaskManager(include_defaults=False).load([str(path)])["tasks"].values()
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(1234)
    task.build_all_requests(limit=limit)
    return task.instances


def race(name: str, ours: Any, peers: list[Any], requests: list[Any], rounds: int) -> bool:
    """Prints how our likelihoods and our speed compare with those of the fastest peer in each round."""

    def timed(model: Any) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        results = model.loglikelihood(requests, disable_tqdm=True)
        return time.perf_counter() - start, np.array(results)

    first, found = timed(ours)
    ratios = []
    for _ in range(rounds):
        own, _ = timed(ours)
        seconds, expected = min(map(timed, peers), key=lambda result: result[0])
        ratios.append(seconds / own)
    gap = np.abs(found - expected).max()
    print(
        f"{name}: {len(requests)} requests; gap {gap:.1e}; {own:.1f} s ({first:.1f} with compiling) against "
        f"{seconds:.1f}; ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return gap < TOLERANCE and statistics.median(ratios) >= SPEED_TARGET


def beside_harness(arguments: argparse.Namespace) -> bool:
    import_transformers()
    from lm_eval.models.huggingface import HFLM

    from maxtrn.lm_eval import MaxtrnLM

    ours = MaxtrnLM(MODEL)
    first = HFLM(MODEL, device="cpu", dtype="float32", batch_size=16)
    peers = [first, HFLM(first.model, tokenizer=first.tokenizer, batch_size=4)]
    with tempfile.TemporaryDirectory() as scratch:
        rows = [as_arc(row) for row in read_rows(arguments.folder / "arc_easy.jsonl")]
        arc = local_task(scratch, "arc", rows, "arc/arc_easy.yaml")
        cases = {"ARC-Easy": (0, arguments.limit), "ARC-Easy, 5 shots": (5, arguments.limit // 6)}
        met = [race(name, ours, peers, requests_of(arc, *case), arguments.rounds) for name, case in cases.items()]

        options = {"until": ["Question:"], "do_sample": False, "max_gen_toks": 32}
        rows = read_rows(arguments.folder / "gsm8k_test.jsonl")
        requests = requests_of(local_task(scratch, "gsm", rows, "gsm8k/gsm8k.yaml", generation_kwargs=options), 0, 16)
    texts = zip(ours.generate_until(requests), first.generate_until(requests, disable_tqdm=True), strict=True)
    same = sum(own == theirs for own, theirs in texts)
    print(f"GSM8K: {same} of {len(requests)} generations are the same")
    return all(met) and same == len(requests)


def main() -> None:
    comparisons = {"published": beside_published, "transformers": beside_transformers, "harness": beside_harness}
    comparisons["rounding"] = with_rounded_logits
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("--tasks", default=",".join(PUBLISHED))
    parser.add_argument("--limit", type=int, default=120, help="rows of each task")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sys.exit(0 if comparisons[arguments.comparison](arguments) else 1)


if __name__ == "__main__":
    main()
