"""CORE's method written out plainly on Transformers, and the harness's stock tasks on local rows."""

import itertools
import json
import random
from pathlib import Path


def plain_core(model, tokenizer, rows, shots, delimiter, limit=None):
    """For each row, in the method's order: whether it is right, and each option's summed log-probability.

    Every option is a forward pass of its own, with no packing and nothing shared.
    """
    import torch

    def solved(row):
        if "choices" in row:
            return row["query"] + delimiter + row["choices"][row["gold"]]
        context = row["context"].strip() if "context" in row else row["context_options"][row["gold"]]
        return context + delimiter + row["continuation"]

    def encode(text):
        return [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]

    def shared(texts):
        return len(list(itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*texts, strict=False))))

    def predict(ids, scored):
        ids = torch.tensor(ids[-model.config.max_position_embeddings :])
        with torch.no_grad():
            logits = model(ids[None, :-1], logits_to_keep=scored).logits[0].log_softmax(-1)
        return logits[range(scored), ids[-scored:]].sum().item(), bool((logits.argmax(-1) == ids[-scored:]).all())

    rows = list(rows)
    random.Random(1337).shuffle(rows)
    rows = rows[:limit]
    answers = []
    for index, row in enumerate(rows):
        others = random.Random(1234 + index).sample([other for other in range(len(rows)) if other != index], shots)
        start = "".join(solved(rows[other]) + "\n\n" for other in others)
        if "context" in row:
            whole = encode(start + solved(row))
            context = encode((start + row["context"].strip() + delimiter).strip())
            total, is_greedy = predict(whole, len(whole) - len(context))
            answers.append((is_greedy, [total]))
            continue
        if "choices" in row:
            texts = [encode(start + row["query"] + delimiter + choice) for choice in row["choices"]]
            counts = [len(ids) - shared(texts) for ids in texts]
        else:
            texts = [encode(start + option + delimiter + row["continuation"]) for option in row["context_options"]]
            counts = [shared([ids[::-1] for ids in texts])] * len(texts)
        totals = [predict(ids, count)[0] if count else 0.0 for ids, count in zip(texts, counts, strict=True)]
        losses = [-total / count if count else float("nan") for total, count in zip(totals, counts, strict=True)]
        answers.append((losses.index(min(losses)) == row["gold"], totals))
    return answers


def local_task(folder, name, rows, stock=None, **keys):
    """Writes a task of the harness that reads `rows`, and returns its YAML file. `stock` is a file that it includes."""
    import lm_eval

    data = Path(folder) / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"include": str(Path(lm_eval.__file__).parent / "tasks" / stock)} if stock else {}
    task |= {"task": name, "tag": [], "dataset_path": "json", "dataset_name": None}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(Path(folder) / "datasets")}}
    task |= {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
    path = Path(folder) / f"{name}.yaml"
    path.write_text(json.dumps(task | keys))
    return path


def as_arc(row):
    """A row of CORE's ARC files, with the columns that the harness's own task reads."""
    labels = list("ABCDE"[: len(row["choices"])])
    choices = {"text": row["choices"], "label": labels}
    return {"question": row["query"].removeprefix("Question: "), "choices": choices, "answerKey": labels[row["gold"]]}
