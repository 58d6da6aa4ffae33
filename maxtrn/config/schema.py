"""Declares every setting, with its default, limits and documentation. Those of the model are in `model/settings.py`.

The rest of maxtrn sees settings only as these frozen dataclasses. The locked `ConfigDict` that recipes edit and
`docs/config.md` are both generated from them.
"""

import dataclasses
import json
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxtrn.config.fields import DataSpec, Names, Options, PathName, Resume, SettingValues, rules_of, setting
from maxtrn.config.limits import (
    MAX_COUNT,
    MAX_CPU_DEVICES,
    MAX_DEVICES,
    MAX_EXPERTS,
    MAX_LAYERS,
    MAX_NEW_TOKENS,
    MAX_ROWS,
    MAX_SECONDS,
    MAX_SEQ_LEN,
    MAX_SHOTS,
    MAX_VOCABULARY,
)
from maxtrn.config.model.settings import ModelConfig
from maxtrn.config.model.teacher import Teacher
from maxtrn.config.rl import RLConfig
from maxtrn.redaction import redact_config
from maxtrn.registry import KERNELS, OBJECTIVES, OPTIMIZERS, SCHEDULES, Needs, Rows

FIXED = Resume.FIXED
LEARNING = Resume.LEARNING
DISTILLED_ROWS = {"text": Rows.TEXT, "replies": Rows.CHAT, "samples": Rows.PROMPTS}  # By `train.distill_on`.
BY_CONTENT = Resume.BY_CONTENT
SYNTHETIC = "synthetic"  # The value of `data.train` that means random token ids.
# The keys that `train.pick` may name.
PICKABLE = (
    "model.layers",
    "model.width",
    "model.heads",
    "model.kv_heads",
    "model.head_dim",
    "model.mlp_width",
    "model.ngram_rows",
    "model.ngrams",
    "model.dropout",
    "model.embedding_dropout",
    "data.batch_size",
    "optimizer.lr",
    "optimizer.weight_decay",
    "optimizer.ngram_lr",
    "train.eval_every",
)
# The names that `data.fields` may map to columns.
ROW_FIELDS = ("messages", "system", "prompt", "context", "completion", "chosen", "rejected", "tools")
DATA_VERSION = 2  # The newest `data.version`.
_SUITS_JOB = "Unset: it [suits the job](training.md#defaults-that-suit-the-job)."


@dataclass(frozen=True)
class RunConfig:
    """Where the run is stored, and how it starts."""

    dir: PathName = setting(
        "runs/default", "The folder or [`s3://` URL](storage.md) that gets the checkpoints, the metrics and the log."
    )
    seed: int = setting(0, "The seed of the initial weights and of the order of the data.", FIXED, least=0, below=2**32)
    imports: Names = setting(
        (),
        "Python files or modules to import first, so that the models, objectives and other parts in them are "
        "registered.",
    )
    defer_init: bool = setting(
        False, "Allow `model.init_from` to be absent until training starts. Until then the recipe's own shape is used."
    )
    compile_cache: bool = setting(True, "Keep compiled programs on disk, so that the next start is quicker.")
    peak_tflops: float | None = setting(
        None,
        "The peak TFLOP/s of one device, for MFU. Unset: taken from the table of chips, which has no CPUs.",
        above=0,
        most=10**6,
    )


@dataclass(frozen=True)
class DataConfig:
    """The data to read, and how it becomes batches. A row is one sequence of a batch."""

    train: DataSpec | None = setting(
        "stdlib",
        "The training data: a file, folder, glob, `hf://datasets/NAME`, registered source or `synthetic`; a list of "
        "those; a `{path: weight}` mix; or a Megatron blend. None: training is refused until it is given.",
        BY_CONTENT,
    )
    valid: DataSpec | None = setting(None, "The validation data, in the same forms. Unset: see `holdout`.", BY_CONTENT)
    holdout: float = setting(
        0.05,
        "Without `valid`, the fraction of `train` that is [held out](data.md#validation-data) for validation. 0: none.",
        FIXED,
        least=0,
        below=1,
    )
    split: str | None = setting(
        None, "The shares of `train` for training, validation and testing, written as in Megatron: `969,30,1`.", FIXED
    )
    holdout_max_tokens: int = setting(
        262_144,
        "The most tokens that are held out of each part of a mix. Text is measured in bytes, so that every tokenizer "
        "holds out the same text. With `split`, the most tokens that are scored.",
        FIXED,
        least=2,
        most=MAX_COUNT,
    )
    format: str = setting(
        "auto",
        "The format of the files. `auto` tells it from their names.",
        BY_CONTENT,
        choices=("auto", "text", "json", "csv", "tsv", "parquet", "arrow", "megatron", "tokens"),
    )
    encoding: str = setting("utf-8", "The encoding of files that have no byte-order mark.", BY_CONTENT)
    text_field: str | None = setting(
        None, "The column to train on. Unset: `text`, or if there is none, `input_ids`.", BY_CONTENT
    )
    pair_field: str | None = setting(None, "For `classify`: the column of a pair's second text.", BY_CONTENT)
    label_field: str | None = setting(None, "For `classify` and `kto`: the column of the label.", BY_CONTENT)
    fields: Options = setting(
        {},
        "The names of your columns, if they are not the [usual ones](finetuning.md#data). `ignore` lists columns and "
        "keys to leave unread.",
        BY_CONTENT,
    )
    chat_template: PathName = setting(
        "auto",
        "A Jinja file that formats chats. `auto`: the tokenizer's template, or a default if it has none. `none`: "
        "plain prompts and replies get no template.",
        BY_CONTENT,
    )
    template_options: Options = setting(
        {},
        "Defaults for the chat template's own variables, such as `enable_thinking`. The export keeps them.",
        BY_CONTENT,
    )
    template_date: str | None = setting(
        None,
        "The date for a chat template that writes one, as 2026-01-31. Unset: the day that the run began.",
        BY_CONTENT,
    )
    special_tokens: bool | None = setting(
        None,
        "Whether text that spells a special token becomes that token. Unset: it does in dialogues, and not elsewhere.",
        BY_CONTENT,
    )
    overlong: str = setting(
        "refuse",
        "What to do with a dialogue, pair or labelled text that does not fit in a row.",
        BY_CONTENT,
        choices=("refuse", "drop", "truncate"),
    )
    prompt_template: str | None = setting(
        None, "A Jinja template that makes a plain prompt from `prompt`, `context`, `system` and `row`.", BY_CONTENT
    )
    max_examples: int | None = setting(
        None,
        "Take only the first N dialogues, pairs or labelled texts of each input.",
        BY_CONTENT,
        least=1,
        most=MAX_COUNT,
    )
    skip_bad_rows: bool = setting(
        False, "Count and leave out faulty dialogues, instead of stopping at the first.", BY_CONTENT
    )
    pack: bool = setting(
        True, "Pack several dialogues or pairs into each row. If false, each gets a row of its own.", FIXED
    )
    step_examples: int = setting(
        0,
        "The most dialogues or pairs in a step. Rows are packed no fuller, but hold one at least. 0: no limit. "
        f"{_SUITS_JOB}",
        FIXED,
        least=0,
        most=MAX_COUNT,
        suits_job=True,
    )
    epoch_multiple: int = setting(
        1,
        "Each epoch is filled out with empty rows to a multiple of this many. Unset: `batch_size` in a run that counts "
        "epochs, so that no step takes rows of two, and otherwise 1.",
        FIXED,
        least=1,
        most=MAX_ROWS,
        suits_job=True,
    )
    mask_rate: float = setting(0.15, "For `mlm`: the fraction of the tokens to predict.", LEARNING, above=0, below=1)
    tokenizer: PathName = setting(
        "bytes",
        "`bytes`, `bpe:SIZE`, a `tokenizer.json` or its folder, tiktoken ranks, a `tokenizer.pkl`, or a hub name.",
        BY_CONTENT,
    )
    tokenizer_pattern: str | None = setting(
        None,
        "For a tiktoken file, how text is split: `gpt2`, `cl100k`, `o200k` or a regular expression. Unset: chosen by "
        "the file's size.",
        BY_CONTENT,
    )
    cache_dir: PathName | None = setting(None, "The folder of the token cache. Unset: `tokens` in `$MAXTRN_CACHE`.")
    seq_len: int = setting(
        128,
        "The number of tokens in a row. None: enough for the longest example, or for the longest prompt and "
        "`rl.max_tokens`, up to the model's positions.",
        FIXED,
        least=1,
        most=MAX_SEQ_LEN,
        awaits_pick=True,
    )
    batch_size: int = setting(
        16, "The number of rows in one step, over all devices.", LEARNING, least=1, most=MAX_ROWS, awaits_pick=True
    )
    micro_batch_size: int | None = setting(
        None,
        "The most rows that one replica computes at once. Gradients are accumulated over the rest. Unset: all its "
        "rows, or as many as [fit in memory](parallelism.md#fitting-in-memory).",
        least=1,
        most=MAX_ROWS,
    )
    ramp_stages: int = setting(
        1,
        "The batch grows to `batch_size` in this many equal stages, by adding micro-batches.",
        LEARNING,
        least=1,
        below=9,
    )
    ramp_fraction: float = setting(
        0.5, "The fraction of the run after which the batch has its full size.", LEARNING, above=0, below=1
    )
    sampling: str = setting(
        "fixed",
        "Where [rows of text begin](budget.md#sampling): at fixed offsets, at new random ones each epoch, or at the "
        "starts of documents.",
        FIXED,
        choices=("fixed", "random", "aligned"),
    )
    final_mix: Options = setting({}, "The `{path: weight}` mix that the weights of `train` move to, linearly.", FIXED)
    mix_rows: int | None = setting(
        None, "The number of rows consumed at which the mix reaches `final_mix`.", FIXED, least=1, below=2**53
    )
    attend_across_documents: bool = setting(False, "Let documents packed in one row attend to each other.", FIXED)
    learn_document_starts: bool = setting(
        False, "Also learn to predict a document's first token from the end of the document before it.", FIXED
    )
    workers: int = setting(1, "The number of threads that build batches.", least=1, most=512)
    prefetch: int = setting(4, "The number of batches that are kept ready.", least=1, most=2**12)
    options: Options = setting(
        {},
        "Keyword arguments for a registered source. No string among them is written down.",
        BY_CONTENT,
    )
    version: int | None = setting(
        None,
        "Which [rules](data.md#runs-of-earlier-releases) read the data and hold some out. Unset: those that the run "
        "began with, or the newest.",
        FIXED,
        least=1,
        below=DATA_VERSION + 1,
    )

    @property
    def ignored(self) -> frozenset[str]:
        """The columns and keys that `fields.ignore` names."""
        names = self.fields.get("ignore", ())
        return frozenset(name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names))

    @property
    def columns(self) -> dict[str, str]:
        """The user's column for each of `ROW_FIELDS` that has one."""
        return {field: column for field, column in self.fields.items() if field != "ignore"}


@dataclass(frozen=True)
class TrainConfig:
    """The objective, the length of the run, and what the training loop does along the way."""

    objective: str = setting("lm", "The loss to minimise.", FIXED, choices=OBJECTIVES)
    steps: int | None = setting(
        300,
        "The number of optimizer steps. Raise it to extend a finished run. Unset: one epoch.",
        LEARNING,
        least=1,
        below=2**31,
    )
    epochs: float | None = setting(
        None,
        "The number of passes over the data, rounded up to whole steps. It replaces `steps`.",
        LEARNING,
        above=0,
        most=10**9,
    )
    budget_seconds: float | None = setting(
        None,
        "Train for [this many seconds](budget.md). It replaces `steps` and `epochs`.",
        LEARNING,
        above=0,
        most=MAX_SECONDS,
    )
    free_steps: int = setting(
        5, "Start-up and this many first steps do not count against the time budget.", LEARNING, least=0, most=MAX_COUNT
    )
    free_seconds: float = setting(
        900.0,
        "The most seconds of each start that do not count against the budget. 0: all time counts.",
        LEARNING,
        least=0,
        most=MAX_SECONDS,
    )
    pick: Names = setting(
        (),
        "The keys that maxtrn [chooses](budget.md#sizes) to suit the budget and this machine. A key that has a value "
        "keeps it.",
    )
    continue_job: bool = setting(
        False,
        "[Take over](checkpoints.md#continuing-a-job) the step and the optimizer's state of `model.init_from` too.",
        FIXED,
    )
    freeze: Names = setting(
        (), "Patterns for the parameters that are [not trained](training.md#freezing), such as `embedding`.", FIXED
    )
    reference: str = setting(
        "live",
        "The model that `dpo` compares with: the starting model, run at each step (`live`) or once beforehand "
        "(`precomputed`); or the LoRA base without adapters (`base`).",
        FIXED,
        choices=("live", "precomputed", "base"),
    )
    teacher: PathName | None = setting(
        None,
        "The model that [`distill`](distillation.md) learns from. It must have the student's tokenizer.",
        BY_CONTENT,
    )
    distill_on: str | None = setting(
        None,
        "The tokens that `distill` learns on: running `text`, the `replies` of dialogues, or the student's own "
        "`samples`. Unset: `text` if the data is plain text, and otherwise `replies`.",
        FIXED,
        choices=tuple(DISTILLED_ROWS),
    )
    precision: str = setting(
        "auto",
        "The [precision](parallelism.md#precision) of the computation. `auto`: bf16 where the hardware has it, and "
        "otherwise fp32.",
        LEARNING,
        choices=("auto", "fp32", "bf16", "bf16_sr", "fp8"),
    )
    remat: str = setting(
        "none",
        "What the backward pass recomputes, to save memory. Unless you set it, a run takes more if it must to "
        "[fit](parallelism.md#fitting-in-memory).",
        choices=("none", "light", "selective", "full"),
    )
    remat_layers: int | None = setting(
        None,
        "Recompute only the first N layers; in a pipeline, the first N of each virtual stage. Unset: all.",
        least=0,
        most=MAX_COUNT,
    )
    scan_layers: bool | None = setting(
        None,
        "Compile one block and loop over it. Unset: only on GPUs, with `remat=full`, with `lora.dropout`, or with "
        "dropless experts and any remat.",
    )
    log_every: int = setting(
        10,
        "The number of steps between rows of `metrics.jsonl`. The last step is always logged.",
        least=1,
        most=MAX_COUNT,
    )
    log_format: str = setting(
        "maxtrn",
        "Print each logged step as [another tool](migrating.md#logs) does, so that its log parsers work.",
        choices=("maxtrn", "megatron", "torchtitan", "maxtext"),
    )
    eval_every: int = setting(
        0,
        f"The number of steps between validations. 0: only at the end, and at the start from a model. {_SUITS_JOB}",
        least=0,
        most=MAX_COUNT,
        suits_job=True,
    )
    eval_tasks: Names = setting((), "[Benchmarks](evaluation.md#during-training) to score at each validation.")
    eval_task_limit: int = setting(500, "The most rows of each of `eval_tasks`. 0: all.", least=0, most=MAX_COUNT)
    eval_task_shots: int | None = setting(
        None, "The solved examples before each row of `eval_tasks`. Unset: each task's own.", least=0, most=MAX_SHOTS
    )
    eval_task_chat: bool = setting(False, "Put the prompts of lm-eval's `eval_tasks` through the chat template.")
    early_stopping: int = setting(
        0,
        "[Stop](training.md#stopping-early) after this many validations in a row with no lower loss. 0: never.",
        least=0,
        most=MAX_COUNT,
    )
    max_nonfinite_steps: int = setting(
        5,
        "A step whose loss or gradients are not finite is skipped. This many in a row stop the run.",
        least=1,
        most=MAX_COUNT,
    )
    profile_start: int = setting(
        0, "The first step that the JAX profiler records. 0: no profile.", least=0, most=MAX_COUNT
    )
    profile_steps: int = setting(3, "The number of steps that the profiler records.", least=1, most=MAX_COUNT)
    tensorboard: bool = setting(True, "Write curves to `tensorboard/`.")
    trackers: Names = setting((), "Also send the curves to [`mlflow` or `wandb`](tracking.md), or to both.")
    sample_prompt: str = setting("", "The start of the sample that `maxtrn train` prints at the end.")
    sample_tokens: int = setting(
        120, "The length of that sample, in tokens. 0: no sample.", least=0, most=MAX_NEW_TOKENS
    )
    options: Options = setting(
        {}, "Keyword arguments for the objective, such as [DPO's](finetuning.md#dpo-and-orpo).", LEARNING
    )

    @property
    def needs(self) -> Needs:
        """What the objective needs: its kind of rows, and whether it has a reference model."""
        needs = OBJECTIVES.needs(self.objective)
        if needs.teacher and self.distill_on:
            return dataclasses.replace(needs, rows=DISTILLED_ROWS[self.distill_on])
        return needs

    @property
    def awaits_rows(self) -> bool:
        """Whether the data is still to decide the kind of rows. Until it has, `needs` has running text."""
        return self.needs.teacher and self.needs.rows is Rows.TEXT and not self.distill_on

    @property
    def counts_epochs(self) -> bool:
        """Whether the run's length is a number of passes over the data, and not of steps or seconds."""
        return bool(self.epochs or not self.steps) and not self.budget_seconds


@dataclass(frozen=True)
class OptimizerConfig:
    """The update rule and its learning rate."""

    name: str = setting("adamw", "The update rule.", FIXED, choices=OPTIMIZERS)
    lr: float = setting(3e-3, f"The peak learning rate. {_SUITS_JOB}", LEARNING, least=0, suits_job=True)
    embedding_lr_scale: float = setting(
        1.0, "A factor on the learning rate of the embedding tables.", LEARNING, least=0
    )
    head_lr_scale: float = setting(1.0, "A factor on the learning rate of an untied output head.", LEARNING, least=0)
    vector_lr_scale: float = setting(
        1.0, "A factor on the learning rate of norms, biases and scalars.", LEARNING, least=0
    )
    ngram_lr: float | None = setting(
        None,
        "Update only the rows of the [n-gram tables](budget.md#n-gram-tables) that a step looks up, by Adagrad at this "
        "rate. Unset or 0: they are updated whole, as embeddings are.",
        FIXED,
        least=0,
        most=10,
    )
    weight_decay: float = setting(
        0.1,
        "The decoupled weight decay of matrices. Norms and biases are not decayed.",
        LEARNING,
        least=0,
        awaits_pick=True,
    )
    beta1: float = setting(0.9, "The decay rate of Adam's first moment.", LEARNING, least=0, below=1)
    beta2: float = setting(0.95, "The decay rate of Adam's second moment.", LEARNING, least=0, below=1)
    eps: float = setting(1e-8, "The epsilon that is added to Adam's denominator.", LEARNING, above=0)
    momentum: float = setting(0.95, "The momentum of Muon and SGD.", LEARNING, least=0, below=1)
    average: float = setting(
        0.0,
        "Validate and save a moving average of the weights, over about this fraction of the steps so far. 0: no "
        "average.",
        FIXED,
        least=0,
        below=1,
    )
    clip_norm: float = setting(1.0, "Clip the gradients to this global norm. 0: no clipping.", LEARNING, least=0)
    schedule: str = setting(
        "cosine",
        "How the learning rate changes after warm-up. `wsd` holds it, and then decays it.",
        LEARNING,
        choices=SCHEDULES,
    )
    warmup_steps: int = setting(
        20,
        f"The number of steps over which the learning rate climbs to `lr`. {_SUITS_JOB}",
        LEARNING,
        least=0,
        most=MAX_COUNT,
        suits_job=True,
    )
    decay_steps: int | None = setting(
        None,
        "The step at which the decay ends. The rate then stays at its lowest. Unset: the last step.",
        LEARNING,
        least=0,
        most=MAX_COUNT,
    )
    schedule_style: str = setting(
        "maxtrn",
        "The tool whose way of [counting a schedule's steps](migrating.md#schedules) is followed, to get exactly its "
        "rates.",
        LEARNING,
        choices=("maxtrn", "megatron", "nemo"),
    )
    decay_fraction: float = setting(
        0.2,
        "For `wsd`: the fraction of the steps after warm-up during which the rate decays.",
        LEARNING,
        above=0,
        most=1,
    )
    min_lr_ratio: float = setting(
        0.1, "The learning rate at the last step, as a fraction of `lr`.", LEARNING, least=0, most=1
    )
    options: Options = setting({}, "Keyword arguments for a registered optimizer.", LEARNING)
    schedule_options: Options = setting({}, "Keyword arguments for a registered schedule.", LEARNING)


@dataclass(frozen=True)
class MeshConfig:
    """How the devices are arranged. It changes speed and memory, never what is learned."""

    data: int | None = setting(
        None,
        "Data parallelism: replicas that each hold a whole copy of the model. Unset: the devices left over.",
        least=1,
        most=MAX_DEVICES,
    )
    fsdp: int = setting(
        1,
        "FSDP: replicas that shard one copy of the weights and optimizer state. -1: as many as possible.",
        least=-1,
        most=MAX_DEVICES,
    )
    tensor: int = setting(
        1, "Tensor parallelism: devices that split the heads, the MLP and the vocabulary.", least=1, most=MAX_DEVICES
    )
    context: int = setting(1, "Context parallelism: devices that split each row's tokens.", least=1, most=MAX_DEVICES)
    stage: int = setting(1, "Pipeline parallelism: stages that split the layers.", least=1, most=MAX_LAYERS)
    expert: int = setting(
        1,
        "Expert parallelism: replicas that split the experts. For other layers it acts as `data` does.",
        least=1,
        most=MAX_EXPERTS,
    )
    sequence_parallel: bool = setting(False, "Between blocks, also shard the sequence over `tensor`.")
    zero1: bool = setting(False, "ZeRO-1: also shard the optimizer's state over `data`.")
    context_method: str = setting(
        "ring", "How keys and values reach the other devices of `context`.", choices=("ring", "all_gather")
    )
    # The pipeline idles for a fraction (stage - 1) / (microbatches x stage_repeats + stage - 1) of each step.
    microbatches: int | None = setting(
        None,
        "The number of micro-batches in one pass of the pipeline. Unset: up to `4 * stage`.",
        least=1,
        most=MAX_ROWS,
    )
    stage_repeats: int = setting(
        1,
        "The number of virtual stages on each device: how often a micro-batch goes round the pipeline.",
        least=1,
        most=MAX_LAYERS,
    )
    cpu_devices: int | None = setting(
        None,
        "The number of virtual devices that each process splits its CPU into. Unset: as many as the cores, the mesh "
        "and the batch allow. A run that samples takes only those that the mesh needs.",
        least=1,
        most=MAX_CPU_DEVICES,
    )
    neuron_cores: int | None = setting(
        None,
        "The number of physical cores in one Trainium device, which AWS calls LNC. Unset: `NEURON_LOGICAL_NC_CONFIG`,"
        " or else the chip's default.",
        least=1,
        below=3,
    )
    memory_gib: float | None = setting(
        None,
        "The GiB that arrays [may take](parallelism.md#fitting-in-memory) on each accelerator, or on a CPU in each "
        "process. Unset: what is free as the run starts.",
        above=0,
        most=MAX_COUNT,
    )
    on_gpus: Options = setting(
        {}, "Other values of this section's keys, for GPUs. A key that is set after this one holds on every machine."
    )

    def __hash__(self) -> int:
        """Compiled programs are cached by their mesh, and a mapping has no hash."""
        return hash(tuple(value for name, value in vars(self).items() if name != "on_gpus"))


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters, trained in place of the weights. An adapter in `model.init_from` brings its own."""

    rank: int = setting(
        0, "The rank of each adapter. 0: no adapters, and all the weights are trained.", FIXED, least=0, below=2**16
    )
    alpha: float | None = setting(
        None, "An adapter's output is scaled by `alpha / rank`. Unset: `2 * rank`.", FIXED, above=0
    )
    targets: Names = setting(
        (), "The layers to adapt, by our names or those of Transformers. Empty: every `Linear` in the blocks.", FIXED
    )
    dropout: float = setting(0.0, "The dropout rate of an adapter's input.", LEARNING, least=0, below=1)
    rslora: bool = setting(False, "Divide `alpha` by the square root of the rank instead.", FIXED)
    base_precision: str = setting(
        "auto",
        "The type in which the frozen matrices are kept. `auto`: bf16, except on a CPU or in an fp32 run. `nf4` is "
        "QLoRA: four bits in the layers, and `auto` elsewhere. A run cannot be resumed into or out of `nf4`.",
        LEARNING,
        choices=("auto", "fp32", "bf16", "nf4"),
    )
    base: PathName | None = setting(
        None, "Where the frozen weights are now, if they have moved since the adapter or the run was saved."
    )
    new_rows: int = setting(
        0,
        "How many rows of the embedding and the head are trained too. `model.add_tokens` sets it.",
        FIXED,
        least=0,
        most=MAX_VOCABULARY,
    )
    first_new_row: int = setting(0, "The token id of the first of those rows.", FIXED, least=0, most=MAX_VOCABULARY)

    @property
    def is_quantised(self) -> bool:
        """Whether the layers' frozen matrices are in NF4."""
        return self.base_precision == "nf4"

    @property
    def scale(self) -> float:
        """The factor by which an adapter's output is multiplied."""
        alpha = self.alpha or 2 * self.rank
        return alpha / (self.rank**0.5 if self.rslora else self.rank)


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save checkpoints. A run is also saved when it ends or is stopped."""

    every: int = setting(
        100,
        "The number of steps between checkpoints. 0: save only when the run ends or is stopped.",
        least=0,
        most=MAX_COUNT,
    )
    keep: int = setting(2, "How many of the newest checkpoints to keep.", least=1, most=MAX_COUNT)
    keep_best: bool = setting(True, "Also save and keep the checkpoint with the lowest validation loss.")


@dataclass(frozen=True)
class KernelsConfig:
    """The back end of each operation. `auto` takes the best that can run. A named one that cannot run is an error."""

    attention: str = setting("auto", "`auto`, `xla`, `nki`, `nkilib`, `cudnn`, or a registered kernel.")
    norm: str = setting("auto", "`auto`, `xla`, `nki`, or a registered kernel.")
    loss: str = setting("auto", "`auto`, `xla`, `nki`, or a registered kernel.")
    mlp: str = setting("auto", "`auto`, `xla`, or a registered kernel.")
    interpret: bool = setting(False, "Run NKI kernels on the CPU, in the [interpreter](interpreter.md). It is slow.")
    one_hot_embedding: bool = setting(
        False, "Look up embeddings with a matrix product. Use it if a gather fails on Neuron."
    )
    loss_chunk_mib: float | None = setting(
        None,
        "Logits that take more than this many MiB on one device are computed in chunks. Unset: 128 on Trainium, and "
        "otherwise 512.",
        above=0,
        most=MAX_COUNT,
    )

    def as_xla(self) -> "KernelsConfig":
        """Return these settings with XLA as the back end of every operation."""
        return KernelsConfig(**{**vars(self), **dict.fromkeys(KERNELS, "xla")})


@dataclass(frozen=True)
class Config:
    """The checked settings of one run, with a frozen dataclass for each section of `docs/config.md`.

    A `Trainer` makes one from the `ConfigDict` that `maxtrn.load_config` returns.

    Example:
        config = maxtrn.Trainer(maxtrn.load_config("base")).config
        config.model.layers  # 3, filled in from the preset.
        longer = config.replace("train", steps=1000)
    """

    run: RunConfig
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    mesh: MeshConfig
    checkpoint: CheckpointConfig
    kernels: KernelsConfig
    lora: LoraConfig = LoraConfig()
    rl: RLConfig = RLConfig()
    # The shape of `train.teacher`, once that has been opened.
    teacher: Teacher | None = None
    # Whether `data.seq_len` was None. Until the data has been read, it then holds a stand-in.
    awaits_seq_len: bool = False
    # The dotted keys that were left to suit the job. Until the data has been read, some hold stand-ins.
    unset: frozenset[str] = frozenset()
    # The dotted keys that the user has set, as opposed to a recipe. See `editable.py`.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def to_dict(self, *, with_keys: bool = False) -> SettingValues:
        """Return the nested form that `config.json` holds. Secrets are hidden, unless `with_keys`."""
        nested = json.loads(json.dumps({name: dataclasses.asdict(getattr(self, name)) for name in SECTIONS}))
        return nested if with_keys else redact_config(nested)

    @property
    def steps(self) -> int:
        """`train.steps`, or 1 while that waits to be worked out from the data. A time budget overrules it."""
        return self.train.steps or 1

    @property
    def has_reference(self) -> bool:
        """Whether the objective compares the model with a reference. One on samples does so only for a KL term."""
        needs = self.train.needs
        return needs.reference and (needs.rows is not Rows.PROMPTS or self.rl.beta > 0)

    @property
    def models(self) -> list[ModelConfig]:
        """The model, and any teacher."""
        return [self.model, self.teacher.model] if self.teacher else [self.model]

    @property
    def common_width(self) -> int:
        """The greatest number that divides the widths of the model and of any teacher, as `mesh.fsdp` must."""
        return math.gcd(*(model.width or 0 for model in self.models))

    @property
    def rows_per_example(self) -> int:
        """The rows that one row of the data becomes. A prompt has several completions, which may each be reused."""
        return self.rl.samples * self.rl.iterations if self.train.needs.rows is Rows.PROMPTS else 1

    def replace(self, section: str, **values: object) -> "Config":
        """Return a copy in which some keys of `section` have new values. The values are not checked."""
        keys = {f"{section}.{name}" for name in values}
        changed: dict[str, Any] = {section: dataclasses.replace(getattr(self, section), **values)}
        return dataclasses.replace(self, **changed, unset=self.unset - keys, given=self.given | keys)

    def value(self, key: str) -> Any:
        """Return the setting with this dotted key."""
        return operator.attrgetter(key)(self)


# The dataclass of each section by name, and the field of each setting by its dotted key.
SECTIONS: Mapping[str, Any] = {
    section.name: section.type for section in dataclasses.fields(Config) if dataclasses.is_dataclass(section.type)
}
FIELDS: Mapping[str, dataclasses.Field] = {
    f"{name}.{field.name}": field for name, section in SECTIONS.items() for field in dataclasses.fields(section)
}
# A run whose step would not fit in memory picks those of these that the user has not set.
MEMORY_KEYS = ("data.micro_batch_size", "train.remat")
JOB_KEYS = tuple(key for key, field in FIELDS.items() if rules_of(field).suits_job)
