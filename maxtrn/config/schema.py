"""Every setting, with its default, limits and documentation.

These frozen dataclasses are all that inner code sees. They also generate the locked `ConfigDict`
that recipes edit, and `docs/config.md`.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxtrn.config.fields import DataSpec, Names, Options, PathName, Resume, setting
from maxtrn.registry import KERNELS, OBJECTIVES, OPTIMIZERS, SCHEDULES, Needs
from maxtrn.storage.files import hide_keys

FIXED, LEARNING, BY_CONTENT = Resume.FIXED, Resume.LEARNING, Resume.BY_CONTENT
SYNTHETIC = "synthetic"
PICKABLE = (  # What `train.pick` may name.
    *(f"model.{size}" for size in ("layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "ngram_rows")),
    *("model.ngrams", "model.dropout", "model.embedding_dropout"),
    *("data.batch_size", "optimizer.lr", "optimizer.weight_decay"),
)
ROW_FIELDS = ("messages", "system", "prompt", "context", "completion", "chosen", "rejected", "tools")


@dataclass(frozen=True)
class RunConfig:
    """Where the run lives, and what it starts from."""

    dir: PathName = setting("runs/default", "Folder or [`s3://` URL](storage.md) for checkpoints, metrics and the log.")
    seed: int = setting(0, "Seed of the initial weights and the data order.", FIXED, least=0, below=2**32)
    imports: Names = setting((), "Python files or modules to import first, for the parts they register.")
    defer_init: bool = setting(
        False, "Until training starts, `model.init_from` may be absent, and the recipe's shape stands in for it."
    )
    compile_cache: bool = setting(True, "Keep compiled programs on disk, so that the next start is quicker.")
    peak_tflops: float | None = setting(
        None, "Peak TFLOP/s of one device, for MFU. Unset: from the chip table, which has no CPUs.", above=0
    )


@dataclass(frozen=True)
class ModelConfig:
    """The model. What is left unset comes from the preset in `name`."""

    name: str = setting("tiny", "A preset, a family, or a registered model.", FIXED)
    init_from: PathName | None = setting(
        None,
        "A run, checkpoint, Hugging Face folder or hub name to [start from](models.md#starting-from-a-model). "
        "Its shape and tokenizer replace the recipe's.",
        FIXED,
    )
    layers: int | None = setting(None, "Number of blocks.", FIXED, least=1)
    width: int | None = setting(None, "Width of the residual stream.", FIXED, least=1)
    heads: int | None = setting(None, "Query heads.", FIXED, least=1)
    kv_heads: int | None = setting(None, "Key and value heads. With no preset value: `heads`.", FIXED, least=1)
    head_dim: int | None = setting(None, "Width of a head. Unset: `width / heads`.", FIXED, least=2)
    mlp_width: int | None = setting(
        None, "Hidden width of the MLP. With no preset value: `3 * width` for SwiGLU, else `4 * width`.", FIXED, least=1
    )
    vocab_size: int | None = setting(
        None, "Rows of the embedding. With no preset value: the tokenizer's size.", FIXED, least=2
    )
    tie_embeddings: bool | None = setting(None, "Use the embedding as the output head.", FIXED)
    rope_theta: float | None = setting(None, "Base of the rotary frequencies.", FIXED, above=0)
    rope_scaling: Options = setting(
        {}, "[Scaling](models.md#positions) of the rotary frequencies, as Transformers spells it.", FIXED
    )
    rotary_fraction: float | None = setting(
        None, "The share of each head that is rotated. 0: positions are learned instead.", FIXED, least=0
    )
    max_positions: int | None = setting(
        None, "The longest row that the model is for; learned positions end there. 0: `data.seq_len`.", FIXED, least=0
    )
    sliding_window: int | None = setting(
        None, "The most tokens that one attends to, itself included. 0: no limit.", FIXED, least=0
    )
    window_pattern: str = setting(
        "S", "Which layers have the `sliding_window`, S, and which none, L. It repeats, and ends on the last.", FIXED
    )
    token_types: int | None = setting(None, "Rows of the table that tells a pair's texts apart.", FIXED, least=0)
    norm: str | None = setting(None, "RMSNorm or LayerNorm.", FIXED, choices=("rms", "layer"))
    norm_eps: float | None = setting(None, "Epsilon of the norms.", FIXED, above=0)
    activation: str | None = setting(
        None, "Of the MLP. `relu2` is ReLU squared.", FIXED, choices=("swiglu", "gelu", "gelu_tanh", "relu", "relu2")
    )
    qk_norm: bool = setting(False, "Normalise each head's queries and keys, as Qwen3 does unasked.", FIXED)
    embedding_norm: bool = setting(False, "Normalise the embeddings before the first block.", FIXED)
    residual_scalars: bool = setting(
        False, "Before each block, mix the stream with the embeddings, by two learned numbers.", FIXED
    )
    value_embeddings: int = setting(
        0, "Tables by token that are added to attention's values. The layers take them in turn.", FIXED, least=0
    )
    ngrams: int = setting(
        1,
        "Also embed a hash of the last 2 tokens, of the last 3, and so on up to this many.",
        FIXED,
        least=1,
        below=9,
        awaits_pick=True,
    )
    ngram_rows: int | None = setting(None, "Rows of each of those tables. Unset: 4096.", FIXED, least=2, below=2**22)
    logit_cap: float = setting(0.0, "Logits become `cap * tanh(logit / cap)`. 0: no cap.", FIXED, least=0)
    attention_bias: bool | None = setting(None, "Give attention's four projections biases.", FIXED)
    mlp_bias: bool | None = setting(None, "Give the MLP's projections biases.", FIXED)
    parallel_residual: bool | None = setting(None, "Feed the MLP the block's input, as attention is fed.", FIXED)
    dropout: float | None = setting(None, "Dropout of what attention and the MLP add.", LEARNING, least=0, below=1)
    attention_dropout: float | None = setting(
        None, "Dropout of attention's weights. Above 0, training uses no attention kernel.", LEARNING, least=0, below=1
    )
    mlp_dropout: float = setting(0.0, "Dropout of a dense MLP's hidden units.", LEARNING, least=0, below=1)
    embedding_dropout: float | None = setting(
        None, "Dropout before the first block. Unset: `dropout`.", LEARNING, least=0, below=1
    )
    classifier_dropout: float | None = setting(
        None, "Dropout before the classifier. Unset: `dropout` in an encoder, else 0.", LEARNING, least=0, below=1
    )
    labels: Names | None = setting(
        None, "For `classify`: the classes, in order. Unset: those of `init_from`. With none: the data's.", FIXED
    )
    init_std: float = setting(0.02, "Standard deviation of the initial matrices.", FIXED, above=0)
    zero_init: bool = setting(False, "Start the head, and the last matrix of each attention and MLP, at zero.", FIXED)
    experts: int | None = setting(None, "Experts in each MLP. 0: a dense model.", FIXED, least=0)
    experts_per_token: int = setting(2, "Experts that each token goes to.", FIXED, least=1)
    capacity_factor: float | None = setting(
        None,
        "An expert takes this many times its even share of a row, and drops the rest. Unset: dropless.",
        LEARNING,
        above=0,
    )
    balance_weight: float = setting(0.01, "Weight of the router's balancing loss.", LEARNING, least=0)
    router_z_weight: float = setting(0.001, "Weight of the router's z loss.", LEARNING, least=0)
    options: Options = setting({}, "Keyword arguments for a registered model.", FIXED)


@dataclass(frozen=True)
class DataConfig:
    """What to read, and how it becomes batches."""

    train: DataSpec = setting(
        "stdlib",
        "A file, folder, glob, registered source or `synthetic`; a list; a `{path: weight}` mix; or Megatron's blend.",
        BY_CONTENT,
    )
    valid: DataSpec | None = setting(None, "Validation data, in the same forms. Unset: see `holdout`.", BY_CONTENT)
    holdout: float = setting(
        0.05, "With no `valid`, the share of `train`, from its end, to validate on. 0: none.", FIXED, least=0, below=1
    )
    split: str | None = setting(
        None, "Megatron's shares of `train` to train, validate and test on, as in `969,30,1`.", FIXED
    )
    holdout_max_tokens: int = setting(
        262_144,
        "The most tokens held out of each part of a mix. With `split`, the most that are scored.",
        FIXED,
        least=2,
    )
    format: str = setting(
        "auto",
        "How to read files. `auto` goes by their names.",
        BY_CONTENT,
        choices=("auto", "text", "json", "csv", "tsv", "parquet", "arrow", "megatron", "tokens"),
    )
    encoding: str = setting("utf-8", "Encoding of files that have no byte-order mark.", BY_CONTENT)
    text_field: str | None = setting(None, "The column to train on. Unset: `text`, else `input_ids`.", BY_CONTENT)
    pair_field: str | None = setting(None, "For `classify`: the column of a pair's second text.", BY_CONTENT)
    label_field: str | None = setting(None, "For `classify`: the column of the class.", BY_CONTENT)
    fields: Options = setting(
        {}, "For `sft`, `dpo` and `orpo`: the columns, if they have no [usual names](finetuning.md#data).", BY_CONTENT
    )
    chat_template: PathName = setting(
        "auto", "`auto`: the tokenizer's, else a default. `none`: plain strings take none. Or a Jinja file.", BY_CONTENT
    )
    prompt_template: str | None = setting(
        None, "Jinja text that makes a plain prompt from `prompt`, `context`, `system` and `row`.", BY_CONTENT
    )
    max_examples: int | None = setting(
        None, "Take only the first N dialogues, pairs or labelled texts of each input.", BY_CONTENT, least=1
    )
    skip_bad_rows: bool = setting(
        False, "Count and leave out dialogues that have a fault, and do not stop.", BY_CONTENT
    )
    pack: bool = setting(True, "Fit several dialogues or pairs in a row, or else give each its own.", FIXED)
    mask_rate: float = setting(0.15, "For `mlm`: the share of the tokens to predict.", LEARNING, above=0, below=1)
    tokenizer: PathName = setting(
        "bytes",
        "`bytes`, `bpe:SIZE`, a `tokenizer.json` or its folder, tiktoken ranks, a `tokenizer.pkl`, or a hub name.",
        BY_CONTENT,
    )
    tokenizer_pattern: str | None = setting(
        None, "For a tiktoken file: `gpt2`, `cl100k`, `o200k` or a regular expression. Unset: by its size.", BY_CONTENT
    )
    cache_dir: PathName | None = setting(None, "Folder of the token cache. Unset: `tokens` in `$MAXTRN_CACHE`.")
    seq_len: int = setting(128, "Tokens in a row.", FIXED, least=1)
    batch_size: int = setting(16, "Rows a step, over all devices.", LEARNING, least=1, awaits_pick=True)
    micro_batch_size: int | None = setting(
        None, "The most rows that one replica takes at once; the rest are accumulated. Unset: all its rows.", least=1
    )
    ramp_stages: int = setting(
        1,
        "The batch grows to `batch_size` in this many equal stages, by more micro-batches.",
        LEARNING,
        least=1,
        below=9,
    )
    ramp_fraction: float = setting(
        0.5, "The share of the run after which the batch is whole.", LEARNING, above=0, below=1
    )
    sampling: str = setting(
        "fixed",
        "Where [rows of text begin](budget.md#sampling): on one grid, on a new one each epoch, or at documents.",
        FIXED,
        choices=("fixed", "random", "aligned"),
    )
    final_mix: Options = setting({}, "The `{path: weight}` that a mix moves to, in a straight line.", FIXED)
    mix_rows: int | None = setting(
        None, "The count of rows consumed at which it gets there.", FIXED, least=1, below=2**53
    )
    attend_across_documents: bool = setting(False, "Let documents packed in one row attend to each other.", FIXED)
    learn_document_starts: bool = setting(False, "Also predict a document's first token, from the one before.", FIXED)
    workers: int = setting(1, "Threads that build batches.", least=1)
    prefetch: int = setting(4, "Batches kept ready.", least=1)
    options: Options = setting(
        {},
        "Keyword arguments for a registered source. A token or password among them is never written down.",
        BY_CONTENT,
    )


@dataclass(frozen=True)
class TrainConfig:
    """The loop."""

    objective: str = setting("lm", "What is minimised.", FIXED, choices=OBJECTIVES)
    steps: int | None = setting(
        300, "Optimizer steps. Raise it to extend a finished run. Unset: one epoch.", LEARNING, least=1, below=2**31
    )
    epochs: float | None = setting(
        None, "Passes over the data, rounded up to whole steps. It replaces `steps`.", LEARNING, above=0
    )
    budget_seconds: float | None = setting(
        None, "Train for [this long](budget.md). It replaces `steps` and `epochs`.", LEARNING, above=0
    )
    free_steps: int = setting(5, "A budget is not charged for start-up, through this step.", LEARNING, least=0)
    free_seconds: float = setting(900.0, "The most that is free at each start. 0: all is charged.", LEARNING, least=0)
    pick: Names = setting(
        (), "Keys to [pick](budget.md#sizes) for the budget and this machine. One that has a value is left alone."
    )
    continue_job: bool = setting(
        False, "Take over the step and the count of samples of `model.init_from`, as well as its weights.", FIXED
    )
    reference: str = setting(
        "live",
        "What `dpo` compares with: the starting model, run at each step or `precomputed`; or the LoRA `base` alone.",
        FIXED,
        choices=("live", "precomputed", "base"),
    )
    precision: str = setting(
        "auto",
        "See [precision](parallelism.md#precision). `auto`: bf16 where the hardware has it, else fp32.",
        LEARNING,
        choices=("auto", "fp32", "bf16", "bf16_sr", "fp8"),
    )
    remat: str = setting(
        "none", "What the backward pass recomputes, to save memory.", choices=("none", "light", "selective", "full")
    )
    remat_layers: int | None = setting(
        None, "Recompute only the first N layers; in a pipeline, of each stage's turn. Unset: all.", least=0
    )
    scan_layers: bool | None = setting(
        None, "Compile one block and loop over it. Unset: only on GPUs, under `full` remat or `lora.dropout`."
    )
    log_every: int = setting(10, "Steps between rows of `metrics.jsonl`. The last step is always logged.", least=1)
    log_format: str = setting(
        "maxtrn",
        "Print each logged step as [that tool](migrating.md#logs) does, for its parsers.",
        choices=("maxtrn", "megatron", "torchtitan", "maxtext"),
    )
    eval_every: int = setting(0, "Steps between validations. 0: at the end only.", least=0)
    max_nonfinite_steps: int = setting(5, "This many skipped steps in a row stop the run.", least=1)
    profile_start: int = setting(0, "First step of the JAX profiler's window. 0: no profile.", least=0)
    profile_steps: int = setting(3, "Steps in the profiler's window.", least=1)
    tensorboard: bool = setting(True, "Write curves to `tensorboard/`.")
    trackers: Names = setting((), "Also send the curves to [`mlflow` or `wandb`](tracking.md), or to both.")
    sample_prompt: str = setting("", "Start of the sample that `maxtrn train` prints at the end.")
    sample_tokens: int = setting(120, "Length of that sample. 0: none.", least=0)
    options: Options = setting(
        {}, "Keyword arguments for the objective, such as [DPO's](finetuning.md#dpo-and-orpo).", LEARNING
    )

    @property
    def needs(self) -> Needs:
        """What the objective declares: its kind of rows, and whether it has a reference model."""
        return OBJECTIVES.needs(self.objective)


@dataclass(frozen=True)
class OptimizerConfig:
    """The update rule and its learning rate."""

    name: str = setting("adamw", "The update rule.", FIXED, choices=OPTIMIZERS)
    lr: float = setting(3e-3, "Peak learning rate.", LEARNING, least=0, awaits_pick=True)
    embedding_lr_scale: float = setting(1.0, "Multiplies the rate of the tables that are looked up.", LEARNING, least=0)
    head_lr_scale: float = setting(1.0, "Multiplies the rate of an untied output head.", LEARNING, least=0)
    vector_lr_scale: float = setting(1.0, "Multiplies the rate of norms, biases and scalars.", LEARNING, least=0)
    weight_decay: float = setting(
        0.1, "Decoupled decay of matrices; norms and biases have none.", LEARNING, least=0, awaits_pick=True
    )
    beta1: float = setting(0.9, "Decay of Adam's mean.", LEARNING, least=0, below=1)
    beta2: float = setting(0.95, "Decay of Adam's variance.", LEARNING, least=0, below=1)
    eps: float = setting(1e-8, "Added to Adam's denominator.", LEARNING, above=0)
    momentum: float = setting(0.95, "Momentum of Muon and SGD.", LEARNING, least=0, below=1)
    average: float = setting(
        0.0,
        "Validate and save a mean of the weights over about this share of the steps so far.",
        FIXED,
        least=0,
        below=1,
    )
    clip_norm: float = setting(1.0, "Largest global gradient norm. 0: no clipping.", LEARNING, least=0)
    schedule: str = setting(
        "cosine", "The rate after warm-up. `wsd` holds it, then decays.", LEARNING, choices=SCHEDULES
    )
    warmup_steps: int = setting(20, "Steps over which the rate climbs to `lr`.", LEARNING, least=0)
    decay_steps: int | None = setting(
        None, "The step at which the decay ends, and the rate stays low. Unset: the last.", LEARNING, least=0
    )
    schedule_style: str = setting(
        "maxtrn",
        "Whose way to [count a schedule's steps](migrating.md#schedules), for the very same rates.",
        LEARNING,
        choices=("maxtrn", "megatron", "nemo"),
    )
    decay_fraction: float = setting(
        0.2, "For `wsd`: the share of the steps after warm-up that decay.", LEARNING, above=0
    )
    min_lr_ratio: float = setting(0.1, "The rate at the last step, as a share of `lr`.", LEARNING, least=0)
    options: Options = setting({}, "Keyword arguments for a registered optimizer.", LEARNING)
    schedule_options: Options = setting({}, "Keyword arguments for a registered schedule.", LEARNING)


@dataclass(frozen=True)
class MeshConfig:
    """How the devices are arranged. It changes speed and memory, never what is learned."""

    data: int | None = setting(None, "Replicas that hold whole copies. Unset: the devices left over.", least=1)
    fsdp: int = setting(
        1, "Replicas that share one copy of the weights and optimizer state. -1: as many as can.", least=-1
    )
    tensor: int = setting(1, "Devices that share each head, MLP and the vocabulary.", least=1)
    context: int = setting(1, "Devices that share each row's tokens.", least=1)
    stage: int = setting(1, "Pipeline stages, which share the layers.", least=1)
    expert: int = setting(1, "Replicas that share the experts. For other layers it acts as `data` does.", least=1)
    sequence_parallel: bool = setting(False, "Between blocks, also cut the sequence over `tensor`.")
    zero1: bool = setting(False, "Also cut the optimizer's state over `data`.")
    context_method: str = setting(
        "ring", "How keys and values reach the other devices of `context`.", choices=("ring", "all_gather")
    )
    # The bubble is (stage - 1) / (microbatches x stage_repeats + stage - 1).
    microbatches: int | None = setting(
        None, "Micro-batches in one pass of the pipeline. Unset: up to `4 * stage`.", least=1
    )
    stage_repeats: int = setting(1, "Times that a micro-batch goes round the stages: virtual stages.", least=1)
    cpu_devices: int | None = setting(
        None,
        "Devices that each process makes of its CPU. Unset: as many as the cores, the mesh and the batch allow.",
        least=1,
        below=4097,
    )
    neuron_cores: int | None = setting(
        None,
        "Physical cores in one Trainium device, which AWS calls LNC. Unset: NEURON_LOGICAL_NC_CONFIG, else the chip's.",
        least=1,
        below=3,
    )


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters, trained in place of the weights. An adapter in `model.init_from` brings its own."""

    rank: int = setting(
        0, "Rank of each adapter. 0: none, and all the weights are trained.", FIXED, least=0, below=2**16
    )
    alpha: float | None = setting(None, "An adapter counts `alpha / rank` times. Unset: `2 * rank`.", FIXED, above=0)
    targets: Names = setting(
        (), "The layers, by our names or Transformers'. None: every `Linear` in the blocks.", FIXED
    )
    dropout: float = setting(0.0, "Dropout of an adapter's input.", LEARNING, least=0, below=1)
    rslora: bool = setting(False, "Divide `alpha` by the square root of the rank instead.", FIXED)
    base_precision: str = setting(
        "auto",
        "The type of the frozen matrices. `auto`: bf16, but on a CPU or in an fp32 run.",
        LEARNING,
        choices=("auto", "fp32", "bf16"),
    )
    base: PathName | None = setting(None, "Where the frozen weights are now, if not where the adapter or the run says.")

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / (self.rank**0.5 if self.rslora else self.rank)


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save. A run is also saved when it ends or is stopped."""

    every: int = setting(100, "Steps between checkpoints. 0: none on the way.", least=0)
    keep: int = setting(2, "How many of the newest to keep.", least=1)
    keep_best: bool = setting(True, "Also save and keep the one with the lowest validation loss.")


@dataclass(frozen=True)
class KernelsConfig:
    """The back end of each operation. `auto` takes the best that can run; a name is obeyed or refused."""

    attention: str = setting("auto", "`auto`, `xla`, `nki`, `nkilib`, `cudnn`, or a registered kernel.")
    norm: str = setting("auto", "`auto`, `xla`, `nki`, or a registered kernel.")
    loss: str = setting("auto", "`auto`, `xla`, `nki`, or a registered kernel.")
    mlp: str = setting("auto", "`auto`, `xla`, or a registered kernel.")
    interpret: bool = setting(False, "Run NKI kernels on the CPU, in the [interpreter](interpreter.md). It is slow.")
    one_hot_embedding: bool = setting(False, "Look tokens up with a matrix product, should a gather fail on Neuron.")
    loss_chunk_mib: float | None = setting(
        None, "Logits larger than this on one device are computed in chunks. Unset: 128 on Trainium, else 512.", above=0
    )

    def as_xla(self) -> "KernelsConfig":
        return KernelsConfig(**{**vars(self), **dict.fromkeys(KERNELS, "xla")})


@dataclass(frozen=True)
class Config:
    """A whole run."""

    run: RunConfig
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    mesh: MeshConfig
    checkpoint: CheckpointConfig
    kernels: KernelsConfig
    lora: LoraConfig = LoraConfig()

    def to_dict(self, *, with_keys: bool = False) -> dict[str, Any]:
        """The nested form that `config.json` holds. A source's options may carry a key, which is left out of it."""
        nested = json.loads(json.dumps(dataclasses.asdict(self)))
        return nested if with_keys else {**nested, "data": {**nested["data"], "options": hide_keys(self.data.options)}}

    @property
    def steps(self) -> int:
        """`train.steps`. Where the data decides them, they count as 1 until it is read. A budget overrules them."""
        return self.train.steps or 1

    def replace(self, section: str, **values: Any) -> "Config":
        return dataclasses.replace(self, **{section: dataclasses.replace(getattr(self, section), **values)})


SECTIONS: Mapping[str, Any] = {section.name: section.type for section in dataclasses.fields(Config)}
FIELDS: Mapping[str, dataclasses.Field] = {
    f"{name}.{field.name}": field for name, section in SECTIONS.items() for field in dataclasses.fields(section)
}
