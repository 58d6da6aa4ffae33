"""`maxtrn.load`, and the model that it returns: its logits, its samples and its score on a file."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from maxtrn.checkpoint.metadata import StoredConfig
from maxtrn.checkpoint.saved import despite_pruning
from maxtrn.config.checking import check_section
from maxtrn.config.presets import Shape, check_length
from maxtrn.config.schema import SECTIONS, Config
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.inference.evaluation import Data, Evaluation, evaluate
from maxtrn.inference.generation import Continuations, Generator, Prompts
from maxtrn.inference.placed import PlacedModel, place
from maxtrn.inference.tasks.suite import Suite
from maxtrn.inference.tasks.task import TaskOptions
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.base import whole_rows
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.objectives.matching import rows_for
from maxtrn.parallel.layout import Layout
from maxtrn.pretrained.opening import Name, open_model
from maxtrn.pretrained.records import default_seq_len
from maxtrn.pretrained.saved_run import log_step, protected
from maxtrn.registry import OBJECTIVES
from maxtrn.storage.files import JsonObject


@dataclasses.dataclass(frozen=True, repr=False)
class Model(PlacedModel):
    """A model's weights on the devices, with all that is needed to use them. `maxtrn.load` makes one.

    Attributes:
        config: The settings of its run, nested as in `config.json`. A model from elsewhere has the defaults.
        tokenizer: Its tokenizer, or None if it came without one.
        params: Its parameters by dotted name.
        frozen: Its variables that are not trained, by dotted name.

    Example:
        >>> model = maxtrn.load("runs/base")
        >>> model.generate("def main(", max_tokens=40)
        >>> model.evaluate("held_out.txt")["bpb"]
    """

    def __repr__(self) -> str:
        return f"<maxtrn model {self.config['model']['name']}, {self.definition.parameter_count:,} parameters>"

    def logits(self, token_ids: ArrayLike, token_types: ArrayLike | None = None) -> jax.Array:
        """Returns the logits `[batch, length, vocabulary]`, or a classifier's `[batch, labels]`.

        Args:
            token_ids: Integers `[batch, length]`. Each row is one document, and nothing is added to it.
            token_types: For a classifier of pairs, `[batch, length]` with 1 in the second text and 0 in the first.
        """
        ids = np.asarray(token_ids)
        size = self.shape.vocab_size
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"Expected integer token ids of shape [batch, length], not {ids.dtype}{list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= size:
            bad = ids.min() if ids.min() < 0 else ids.max()
            raise InputError(f"The token id {bad} is beyond the vocabulary, which has the ids 0 to {size - 1}.")
        if token_types is not None and (not self.shape.labels or np.shape(token_types) != ids.shape):
            raise InputError("token_types are for a classifier, and have the shape of the ids.")
        check_length(self.shape, ids.shape[1], "The length")
        ids = ids.astype(np.int32)
        types = None
        if self.shape.labels:
            types = np.zeros_like(ids) if token_types is None else np.asarray(token_types, np.int32)
        return _logits(self.definition, self.layout, self.compute, self.params, self.frozen, ids, types)

    def generate(
        self,
        prompt: Prompts = "",
        max_tokens: int = 128,
        temperature: float | None = None,
        seed: int = 0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] = (),
        ignore: str | Sequence[str] = (),
        batch_size: int = 16,
        details: bool = False,
    ) -> Continuations:
        """Returns the text that follows `prompt`. A setting that is None comes from the model's generation config.

        Args:
            prompt: A text, a list of chat messages, or a list of token ids, for which it returns ids. A list of
                prompts gives a list. One that is longer than the model's context is refused.
            max_tokens: The most tokens to add. A chat also ends when it has filled the context.
            temperature: Divides the logits. With 0, the likeliest token is always taken.
            seed: Decides the random draws.
            top_k: Draw only from so many of the likeliest tokens.
            top_p: Then draw only from the fewest tokens whose probabilities sum to this.
            min_p: Then draw only from those whose probability is at least this share of the greatest.
            repetition_penalty: Above 1, makes the tokens of the prompt and of the text so far less likely.
            stop: Texts or special tokens before which a continuation ends, as it does before the model's own EOS.
            ignore: Keys of the generation config that are not to be followed, such as `num_beams`.
            batch_size: How many prompts to run at once. It does not change the results.
            details: Return, for each prompt, an object with `text`, `token_ids` and `finish_reason`, which is "stop"
                or "length".
        """
        asked = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
        generator = Generator(self, max_tokens, seed, stop, ignore, temperature=temperature, **asked)
        return generator.generate(prompt, batch_size, details)

    def evaluate(
        self,
        data: Data,
        *,
        objective: str | None = None,
        reference: Name | None = None,
        objective_options: Mapping[str, object] | None = None,
        **settings: object,
    ) -> Evaluation:
        """Returns `loss`, `bpb`, `perplexity`, `tokens` and the objective's own metrics, over all of `data`.

        After them comes what they depend on, such as `seq_len`, `objective` and `reference`. By default a model, the
        runs from it and their exports are all scored in the same way, and every example is scored whole or refused.

        Args:
            data: A file, folder or glob, or rows as a `Trainer` takes them.
            objective: The default is the one that the model was trained with, or `lm` for a tuned model on plain text.
            reference: The model that an objective such as `dpo` compares with. The default is the one that it was
                compared with in training.
            objective_options: Replace those of `train.options`, such as `beta`.
            **settings: `data.*` keys, such as `seq_len` or `text_field`.
        """
        return evaluate(self, data, objective, reference, objective_options or {}, settings)

    def evaluate_tasks(
        self,
        tasks: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        shots: int | None = None,
        limit: int | None = None,
        delimiter: str | None = None,
        chat: bool = False,
        system: str | None = None,
        allow_code: bool = False,
        on_answer: Callable[[JsonObject], None] | None = None,
    ) -> JsonObject:
        """Scores benchmarks, and returns what `maxtrn eval --tasks ... --json` prints.

        Args:
            tasks: Files in CORE's forms, a bundle's folder, and names or YAML files of lm-evaluation-harness.
            shots: The solved examples before each question. The default is each task's own.
            limit: The most rows of each task.
            delimiter: For a file in CORE's forms, the text between a question and its answer.
            chat: For the harness's tasks, whether prompts go through the chat template.
            system: For the harness's tasks, an instruction that comes before each prompt.
            allow_code: Whether the harness may run the code that the model writes, as HumanEval needs.
            on_answer: Is given each row's answer.

        Example:
            >>> model.evaluate_tasks(["piqa.jsonl"], limit=100)["tasks"]["piqa"]["accuracy"]
        """
        names = [tasks] if isinstance(tasks, str | os.PathLike) else tasks
        options = TaskOptions(shots, limit, delimiter, chat, system, allow_code)
        return Suite([os.fspath(name) for name in names], options).report(self, on_answer)


@despite_pruning
def load(
    model: Name,
    *,
    precision: str = "fp32",
    base: Name | None = None,
    model_config: Name | None = None,
    kernels: Mapping[str, object] | None = None,
    **mesh: Any,
) -> Model:
    """Opens a model, and puts its weights on the devices.

    Opening a model never runs its code, so the file that registers a model of your own must have been imported.
    The step of a checkpoint is logged. Weights that are not finite raise a `TrainingError`.

    Args:
        model: A run directory, which means its newest checkpoint, or its best if it stopped early or spent a time
            budget; one checkpoint, such as `RUN/checkpoints/best`; a Hugging Face or PEFT folder; a hub name; or a
            checkpoint of NxD, NNM or Megatron-LM. An adapter is added to its base.
        precision: What to compute in, as for `train.precision`.
        base: Where an adapter's base is, if not where the adapter says.
        model_config: A file that gives the shape, for a checkpoint that holds none.
        kernels: `kernels.*` settings.
        **mesh: `mesh.*` settings, such as `fsdp=8` for a model that is too large for one device.

    Example:
        >>> model = maxtrn.load("runs/base")
        >>> model.logits([[256, 72, 105]]).shape  # [batch, length, vocabulary]
    """
    source = open_model(model, base, model_config)
    with protected(source):
        log_step(source)
        tokenizer = source.tokenizer()
        runtime.reuse_freed_memory()
        layout = dataclasses.replace(Layout.create(batch_size=1, **mesh), tied_table=source.shape.tie_embeddings)
        definition, arrays = place(source, layout)
    params = {name: arrays[name] for name in definition.params}
    frozen = {name: arrays[name] for name in definition.frozen}
    config = source.run or _default_config(source.shape, definition)
    runtime.use_compile_cache(config["run"]["compile_cache"])
    # What a run did to get round a fault still holds. Its other choices of kernel were for its own machine.
    kept = {key: value for key, value in config["kernels"].items() if value == "xla" or key == "one_hot_embedding"}
    chosen = check_section("kernels", {**kept, **(kernels or {})})
    compute = Compute(precision, scan_layers=layout.device.platform == "gpu", kernels=chosen)
    return Model(config, tokenizer, definition, params, frozen, layout, compute, source)


def _default_config(shape: Shape, definition: ModelDef) -> StoredConfig:
    """Returns the settings for a model that maxtrn did not train."""
    config = Config(**{name: section() for name, section in SECTIONS.items()})
    config = config.replace("model", **vars(shape))
    config = config.replace("train", objective=OBJECTIVES.usual(rows_for(definition, shape.labels)))
    config = config.replace("data", seq_len=default_seq_len(shape.max_positions))
    return config.to_dict()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _logits(
    model: ModelDef,
    layout: Layout,
    compute: Compute,
    params: Arrays,
    frozen: Arrays,
    ids: jax.Array,
    types: jax.Array | None,
) -> jax.Array:
    with running(layout.for_any_rows(), compute):
        module = model.bind(params, frozen)
        if types is None:
            return module(ids, *whole_rows(ids))
        return module.classify(ids, *whole_rows(ids), types)
