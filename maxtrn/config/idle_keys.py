"""Finds the keys that a job has no use for, so that a user who sets one is told, and not ignored.

The keys of `mesh` and `kernels` are left alone. They change no result, and a laptop must take a cluster's.
"""

from collections.abc import Iterator

from maxtrn.config.fields import default_of
from maxtrn.config.model.experts import EXPERT_SHAPE, EXPERT_TRAINING
from maxtrn.config.presets import lookup
from maxtrn.config.schema import FIELDS, Config
from maxtrn.errors import InputError
from maxtrn.logs import warn_once
from maxtrn.registry import MODELS, OBJECTIVES, OPTIMIZERS, SCHEDULES, Rows

# Some names in one section, whether the job reads them, and what they would need, to follow "It needs".
_Condition = tuple[str, str, object, str]


def idle_keys(config: Config) -> dict[str, str]:
    """Return the dotted keys that have no effect on this job, each with what it would need."""
    of_data = () if config.train.awaits_rows else _of_data(config)  # `prepare` asks again, once it knows the rows.
    conditions = [*_of_model(config), *of_data, *_of_training(config), *_of_optimizer(config)]
    conditions += _of_sampling(config)
    return {
        f"{section}.{name}": need
        for section, names, is_read, need in conditions
        if not is_read
        for name in names.split()
    }


def refuse_idle_keys(config: Config) -> None:
    """Refuse a key that the user has set to no effect. `config` has its model's sizes filled in."""
    for key, need in idle_keys(config).items():
        # Whoever wrote these into a recipe meant to train adapters, unless they have since turned them off.
        is_meant = key in config.given or (key.startswith("lora.") and "lora.rank" not in config.given)
        if is_meant and key not in config.unset and config.value(key) not in _neutral_values(config, key):
            raise InputError(f"{key} would have no effect. It needs {need}. Set that, or leave {key} out.")
    train = config.train
    replaced = {
        "train.steps": "train.budget_seconds" if train.budget_seconds else "train.epochs",
        "train.epochs": "train.budget_seconds",
        "data.holdout": "data.valid" if config.data.valid else "data.split",
    }
    for key, other in replaced.items():
        if key in config.given and config.value(key) and config.value(other):
            warn_once(f"{other} replaces {key}.")


def _neutral_values(config: Config, key: str) -> list[object]:
    """Return the values of `key` that ask for nothing: its default, its preset's, and 0 where that means off."""
    section, name = key.split(".")
    default = default_of(FIELDS[key])
    preset = lookup(config.model.name)[1].get(name, default) if section == "model" else default
    is_off_at_zero = key == "optimizer.ngram_lr" or (section != "optimizer" and key != "data.pack")
    return [default, preset, *[0] * is_off_at_zero]


def _of_model(config: Config) -> Iterator[_Condition]:
    model = config.model
    rows = config.train.needs.rows
    adapters = "alpha targets dropout rslora base_precision new_rows first_new_row"
    yield "lora", adapters, config.lora.rank, "lora.rank, without which all the weights are trained"
    yield "lora", "base", model.init_from, "a model.init_from"
    yield "run", "defer_init", model.init_from or config.train.teacher, "a model.init_from"
    if not MODELS.is_built_in(lookup(model.name)[0]):  # A user's own code may read any key.
        return
    can_move = model.selection_bias and not config.lora.rank and not config.has_reference
    moving = "model.selection_bias, in a run with no adapters and no reference model"
    yield "model", "selection_bias_rate", can_move, moving
    yield "model", " ".join((*EXPERT_SHAPE, *EXPERT_TRAINING)), model.experts, "a model with experts"
    yield "model", "ngram_rows", model.ngrams > 1 or "model.ngrams" in config.train.pick, "model.ngrams above 1"
    yield "model", "rope_theta", model.rotary_fraction, "a model with rotary positions"
    has_rotated_windows = model.rotary_fraction and model.sliding_window and "S" in str(model.window_pattern)
    yield "model", "window_rope_theta", has_rotated_windows, "rotary positions, and layers with a model.sliding_window"
    yield "model", "sliding_window", "S" in str(model.window_pattern), "an S in model.window_pattern"
    yield "model", "window_pattern", model.sliding_window, "model.sliding_window"
    yield "model", "classifier_dropout", rows is Rows.LABELLED, "train.objective=classify"


def _of_data(config: Config) -> Iterator[_Condition]:
    data = config.data
    rows = config.train.needs.rows
    dialogues = "an objective on dialogues or pairs, such as sft"
    templates = "chat_template template_options template_date prompt_template"
    yield "data", f"{templates} skip_bad_rows", rows.is_dialogue, dialogues
    yield "data", "pack", not rows.is_running_text, f"{dialogues}, since running text always fills its rows"
    yield "data", "step_examples", rows.has_replies and data.pack, f"{dialogues}, and data.pack"
    yield "data", "text_field", not rows.is_dialogue, "an objective on text; data.fields names a dialogue's columns"
    yield "data", "pair_field", rows is Rows.LABELLED, "train.objective=classify"
    yield "data", "label_field", rows in (Rows.LABELLED, Rows.FEEDBACK), "train.objective=classify or kto"
    yield "data", "overlong", not rows.is_running_text, "an objective on examples, since running text is never too long"
    yield "data", "mask_rate", rows is Rows.MASKED, "train.objective=mlm"
    yield "data", "attend_across_documents learn_document_starts", rows.is_running_text, "an objective on running text"
    yield "data", "ramp_fraction", data.ramp_stages > 1, "data.ramp_stages above 1"
    of_models = (config.model.init_from, config.train.teacher)
    is_file = data.tokenizer not in ("bytes", *of_models) and not data.tokenizer.startswith("bpe:")
    yield "data", "tokenizer_pattern", is_file, "a tiktoken file as data.tokenizer"


def _of_training(config: Config) -> Iterator[_Condition]:
    train = config.train
    yield "train", "free_steps free_seconds", train.budget_seconds, "train.budget_seconds"
    yield "train", "reference", config.has_reference, "an objective with a reference model, such as dpo"
    yield "train", "teacher distill_on", train.needs.teacher, "train.objective=distill"
    yield "train", "remat_layers", train.remat != "none", "a train.remat other than none"
    yield "train", "eval_task_limit eval_task_shots eval_task_chat", train.eval_tasks, "train.eval_tasks"
    yield "train", "profile_steps", train.profile_start, "train.profile_start"


def _of_sampling(config: Config) -> Iterator[_Condition]:
    rl = config.rl
    needs = config.train.needs
    if needs.rows is not Rows.PROMPTS:
        sampling = "an objective that samples, such as grpo"
        yield "rl", " ".join(vars(rl)), False, "train.distill_on=samples" if needs.teacher else sampling
        return
    yield "data", "pack epoch_multiple", False, "an objective that does not sample"
    yield "model", "balance_weight router_z_weight", False, "an objective that does not sample"
    of_the_loss = "loss beta epsilon epsilon_high scale_rewards"
    yield "rl", of_the_loss, needs.rewards, "an objective that learns from rewards, such as grpo"
    if needs.rewards and OBJECTIVES.is_built_in(config.train.objective):
        yield "rl", "epsilon epsilon_high", rl.iterations > 1, "rl.iterations above 1, since nothing else is clipped"
        if rl.loss == "cispo":
            yield "rl", "epsilon", False, "an rl.loss other than cispo, which clips only from above"


def _of_optimizer(config: Config) -> Iterator[_Condition]:
    optimizer = config.optimizer
    has_tables = config.model.ngrams > 1 or "model.ngrams" in config.train.pick
    yield "optimizer", "ngram_lr", has_tables, "model.ngrams above 1"
    if config.lora.rank:
        yield "optimizer", "ngram_lr", False, "lora.rank=0, since adapters leave the tables as they are"
    if not (OPTIMIZERS.is_built_in(optimizer.name) and SCHEDULES.is_built_in(optimizer.schedule)):
        return
    yield "optimizer", "momentum", optimizer.name != "adamw", "optimizer.name=muon or sgd; AdamW has optimizer.beta1"
    yield "optimizer", "beta1 beta2 eps", optimizer.name != "sgd", "optimizer.name=adamw or muon"
    yield "optimizer", "decay_fraction", optimizer.schedule == "wsd", "optimizer.schedule=wsd"
    falls = optimizer.schedule != "constant" or optimizer.decay_steps is not None
    yield "optimizer", "min_lr_ratio", falls, "an optimizer.schedule that decays"
    has_head = not config.model.tie_embeddings or config.train.needs.rows in (Rows.LABELLED, Rows.COMPARISONS)
    yield "optimizer", "head_lr_scale", has_head, "a model with model.tie_embeddings=false"
