"""Reads and writes LoRA adapters in PEFT's format."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from maxtrn.config.checking import check_section
from maxtrn.config.fields import Resume
from maxtrn.config.presets import Shape
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.models import lora
from maxtrn.models.definition import ModelDef
from maxtrn.models.mapping import Architecture, Weight
from maxtrn.pretrained import configs
from maxtrn.pretrained.adapted import AdaptedModel
from maxtrn.pretrained.finite import CheckedSource
from maxtrn.pretrained.hugging_face import naming
from maxtrn.pretrained.records import ModelFolder, check_base, scoring_settings, with_scoring
from maxtrn.pretrained.resized import Resized
from maxtrn.pretrained.shards import DTYPES, Shards
from maxtrn.pretrained.source import Index, ModelSource
from maxtrn.pretrained.tensors import read_part, their_tensors
from maxtrn.storage import buckets, hub
from maxtrn.storage.files import JsonObject, JsonValue, read_optional_json
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import Tokenizer

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_NEW_ROWS = ".token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows themselves.
# A key of the weights' metadata. PEFT's config has no place for it, and leaves the base's type to whoever loads it.
_BASE_PRECISION = "maxtrn_base_precision"
# Keys that are read, or that only say which tensors there are. Any other that is set asks for something else than LoRA.
_UNDERSTOOD = (
    *("peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path"),
    *("target_modules", "exclude_modules", "modules_to_save", "fan_in_fan_out", "inference_mode", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "layers_pattern", "eva_config", "runtime_config"),
    *("trainable_token_indices", "ensure_weight_tying", "revision"),
)
# The other ways to start an adapter also change its base.
_ALLOWED: dict[str, list[JsonValue]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def _stem(weight: Weight) -> str:
    return weight.theirs.removesuffix(".weight")


def _factor_weights(theirs: Mapping[str, Weight], targets: Mapping[str, lora.Target]) -> list[Weight]:
    found = []
    for name, target in targets.items():
        stem = _PREFIX + _stem(theirs[name])
        found.append(Weight(target.a, f"{stem}.lora_A.weight", transposed=True, layers=theirs[name].layers))
        found.append(theirs[name]._replace(ours=target.b, theirs=f"{stem}.lora_B.weight", transposed=True))
    return list(dict.fromkeys(found))


def _new_row_weights(theirs: Mapping[str, Weight], rows: Iterable[str]) -> list[Weight]:
    tables = {name: theirs.get(name.removesuffix(lora.NEW_ROWS)) for name in rows}
    return [Weight(name, _PREFIX + _stem(table) + _NEW_ROWS) for name, table in tables.items() if table]


def _new_tokens(indexes: JsonValue, where: str) -> range:
    """Returns the ids in `trainable_token_indices`, which is a list of them, or has one for each table."""
    lists = list(indexes.values()) if isinstance(indexes, dict) else [indexes] if indexes else []
    if not lists:
        return range(0)
    first = lists[0][0] if isinstance(lists[0], list) and lists[0] and type(lists[0][0]) is int else -1
    ids = range(first, first + len(lists[0])) if first >= 0 else range(0)
    if not ids or any(one != list(ids) for one in lists):
        raise InputError(f"{where}: trainable_token_indices must be one run of consecutive ids. Merge it with PEFT.")
    return ids


def _with_fused(theirs: Mapping[str, Weight], stems: set[str]) -> tuple[str, ...]:
    """Returns, as `lora.targets`, all of our matrices that lie in Transformers' tensors `stems`."""
    return tuple(lora.stem(name) for name, weight in theirs.items() if _stem(weight) in stems)


class _Files(ModelFolder):
    """What the adapter's own folder holds."""

    def __init__(
        self, folder: Path, hub_name: str | None, base: ModelSource, task: str | None, new_tokens: range
    ) -> None:
        super().__init__(folder, hub_name)
        self._base = base
        self.files = [folder / WEIGHTS]
        if hub_name:
            buckets.add_files(hub_name, [WEIGHTS])
        self._shards = Shards(folder, self.name, WEIGHTS)
        self.is_for_nf4 = self._shards.metadata.get(_BASE_PRECISION) == "nf4"
        self.has_tokenizer = base.has_tokenizer or (folder / "tokenizer.json").exists()
        # A table that is saved whole may come with the copies that PEFT's wrappers hold, and an adapter on one with a
        # copy of that table.
        names = [name for name in self._shards.shapes if not re.search(r"\.(original_module|modules_to_save)\.", name)]
        self._stored = {re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name): name for name in names}
        if form := lora.their_architecture(ModelDef.from_config(base.shape), base.shape):
            self._stored = self._unwrapped(form)
        self.settings = {**base.settings, "vocab_size": self._vocab_size(new_tokens)}
        if task == "SEQ_CLS":
            self.settings["labels"] = self._labels()
        model = ModelDef.from_config(self.shape)
        self._model = model
        self._theirs = lora.their_weights(model, self.shape)
        self._new_tokens = new_tokens
        found = {re.sub(r"\.\d+\.", ".{}.", name).removeprefix(_PREFIX) for name in self._stored}
        self.targets = _with_fused(self._theirs, {name.rpartition(".lora_")[0] for name in found})
        self._whole = [
            weight for weight in self._theirs.values() if weight.theirs in found and "{}" not in weight.theirs
        ]

    def _unwrapped(self, form: Architecture) -> dict[str, str]:
        """Returns `_stored` under the names that the tensors of a wrapper's adapter have in its text model alone."""
        stored = {name.removeprefix(_PREFIX): in_file for name, in_file in self._stored.items()}
        if outside := naming.outside_text_model(stored, form):
            raise InputError(
                f"{self.name} adapts more than the text model, which is all that maxtrn has: "
                f"{listing(sorted(outside), 3)}. Merge the adapter with PEFT."
            )
        return {_PREFIX + naming.without_wrapper(name, form): in_file for name, in_file in stored.items()}

    def _vocab_size(self, new_tokens: range) -> int:
        """Returns the base's size, or a larger one if the adapter has added tokens."""
        base = self._base.shape
        embedding = lora.their_weights(ModelDef.from_config(base), base).get("embedding.table")
        stored = self._stored.get(_PREFIX + embedding.theirs) if embedding else None
        return self._shards.shapes[stored][0] if stored else max(base.vocab_size, new_tokens.stop)

    def _labels(self) -> tuple[str, ...]:
        heads = [
            shape for name, shape in self._shards.shapes.items() if re.search(r"\.(score|classifier)\.weight$", name)
        ]
        count = heads[0][0] if heads else 0
        known = self._base.shape.labels
        known = tuple(json.loads(self._shards.metadata["labels"])) if "labels" in self._shards.metadata else known
        return known if count in (0, len(known)) else tuple(f"LABEL_{index}" for index in range(count))

    def match(self, rank: int) -> None:
        """Checks that every tensor has a place in the model, and every place a tensor."""
        targets = lora.find_targets(self._model, self.shape, self.targets) if self.targets else {}
        weights = [
            *_factor_weights(self._theirs, targets),
            *(one._replace(theirs=_PREFIX + one.theirs) for one in self._whole),
        ]
        rows = lora.new_rows(self._model, len(self._new_tokens))
        weights += [one for one in _new_row_weights(self._theirs, rows) if one.theirs in self._stored]
        infos = lora.factors(self._model, targets, rank) | self._model.params | rows
        self._weights = {one.ours: one for one in weights}
        self._arrays = {one.ours: infos[one.ours].shape for one in weights}
        wanted = {tensor.name: tensor.shape for tensor in their_tensors(weights, self._arrays)}
        has = {name: self._shards.shapes[stored] for name, stored in self._stored.items()}
        is_tied = self.shape.tie_embeddings and not self.shape.labels
        embedding = next((one.theirs for one in self._whole if one.ours == "embedding.table"), None)
        unties = is_tied and embedding is not None and not self._new_tokens and not self._has_equal_head(embedding)
        if is_tied and (embedding or self._new_tokens):  # The head's tensors then only repeat the embedding's.
            repeats = (f"{_PREFIX}lm_head.weight", f"{_PREFIX}lm_head{_NEW_ROWS}")
            has = {name: shape for name, shape in has.items() if name not in repeats}
        faults = {
            "has tensors that maxtrn has no place for:": has.keys() - wanted.keys(),
            "lacks": wanted.keys() - has.keys() if targets else ["lora_A"],
            f"has other shapes than r={rank} and its base give, for": [
                name for name in has if has[name] != wanted.get(name)
            ],
            # In PEFT the head goes on using the base's table.
            "unties the output head from the embedding, by replacing": [str(embedding)] if unties else [],
        }
        for fault, names in faults.items():
            if names:
                raise InputError(
                    f"{self.name} {fault} {listing(sorted(names), 3)}. Check that its base is {self._base.name}, "
                    "or merge it into that with PEFT."
                )

    def _has_equal_head(self, embedding: str) -> bool:
        names = [self._stored.get(_PREFIX + name) for name in (embedding, "lm_head.weight")]
        tables = [self._shards.read(name, (slice(None), slice(None))) for name in names if name]
        return len(tables) == 2 and np.array_equal(tables[0], tables[1])

    def tokenizer(self) -> Tokenizer | None:
        tokenizer = self._base.tokenizer()
        if not (self._folder / "tokenizer.json").exists():
            return tokenizer
        own = read_tokenizer(str(self._folder.absolute()))
        generation = read_optional_json(self._folder / "generation_config.json")
        generation = generation or (tokenizer.conventions.generation if tokenizer else {})
        conventions = dataclasses.replace(own.conventions, generation=generation, published=True)
        return with_scoring(own.under(conventions), scoring_settings(tokenizer or own, self.shape.max_positions))

    @property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        return self._arrays

    def read(self, name: str, index: Index) -> np.ndarray:
        return read_part(
            self._weights[name], self._arrays[name], index, lambda key, at: self._shards.read(self._stored[key], at)
        )


def read_adapter(folder: Path, hub_name: str | None, open_base: Callable[[JsonValue], ModelSource]) -> AdaptedModel:
    """Opens the adapter in `folder`. `open_base` opens its base, given what the adapter calls it."""
    config = read_optional_json(folder / CONFIG)
    where = f"{hub_name or folder}/{CONFIG}"
    allowed = {**_ALLOWED, "peft_type": ["LORA"], "task_type": ["CAUSAL_LM", "SEQ_CLS"]}
    for key, value in config.items():
        if value and value not in allowed.get(key, [value] if key in _UNDERSTOOD else []):
            raise InputError(
                f"{where}: {key} is {value!r:.60}, which maxtrn does not implement. Merge the adapter with PEFT."
            )
    try:
        given = {"rank": config["r"], "alpha": config.get("lora_alpha", 8), "rslora": config.get("use_rslora") or False}
        settings = check_section("lora", given)
    except (KeyError, InputError) as error:
        raise InputError(f"{where}: r, lora_alpha or use_rslora is missing or wrong ({error}). Correct it.") from None
    base_name = config.get("base_model_name_or_path")
    base = open_base(hub.with_revision(base_name, config.get("revision")) if isinstance(base_name, str) else base_name)
    new_tokens = _new_tokens(config.get("trainable_token_indices"), where)
    files = _Files(folder, hub_name, base, config.get("task_type"), new_tokens)
    check_base(files, base)
    files.match(settings.rank)
    if files.shape.vocab_size != base.shape.vocab_size:
        grown = set(lora.vocabulary_arrays(ModelDef.from_config(files.shape)))
        if lacking := [name for name in grown if name not in files.arrays and name + lora.NEW_ROWS not in files.arrays]:
            raise InputError(
                f"{files.name} adds tokens, and has no rows for them in {listing(lacking)}, so PEFT would leave those "
                "random. Train it with that table in modules_to_save."
            )
        base = Resized(base, files.shape.vocab_size, base.shape.vocab_size, 0)
    has_rows = any(name.endswith(lora.NEW_ROWS) for name in files.arrays)
    settings = dataclasses.replace(
        settings, targets=files.targets, new_rows=len(new_tokens) if has_rows else 0, first_new_row=new_tokens.start
    )
    if files.is_for_nf4:
        settings = dataclasses.replace(settings, base_precision="nf4")
    return AdaptedModel(files, settings, lambda: base)


def _target_modules(stems: set[str], form: Architecture, shape: Shape, *, is_wrapped: bool) -> list[str] | str:
    """Returns what makes PEFT adapt the modules `stems` and no others: a list of their names' ends, or one pattern."""
    every = {_stem(weight) for weight in form.weights(shape)}
    # PEFT takes a bare `up_proj` to mean the experts' too, and does so with each name that a pattern matches.
    is_beside_experts = shape.experts and any(stem.endswith(("gate_proj", "up_proj", "down_proj")) for stem in stems)
    ends = {".".join(stem.rpartition("{}.")[2].split(".")[-2 if is_beside_experts else -1 :]) for stem in stems}
    matched = {stem for stem in every if f".{stem}".endswith(tuple(f".{end}" for end in ends))}
    if matched == stems and not is_wrapped:  # A wrapper's other towers have modules of the same names.
        return sorted(ends)
    # It must not match a wrapper's text model alone, which is what `AutoModelForCausalLM` loads of some. The tensors
    # have other names there, and PEFT would go on without them.
    return "|".join(re.escape(stem).replace(r"\{\}", r"\d+") for stem in sorted(stems))


def adapter_writer(model: AdaptedModel, precision: str) -> tuple[JsonObject, Callable[[Path], None]]:
    """Returns its `adapter_config.json`, and a function that writes its tensors in a folder."""
    shape = model.shape
    definition = model.whole()
    base = model.base
    config = model.config
    theirs = lora.their_weights(definition, shape)
    if base is None:
        raise InputError(f"The base of {model.name} is random, and exists nowhere else. Use --merge.")
    form = lora.their_architecture(definition, shape)
    assert form is not None, "The caller has refused a model with no Hugging Face form."
    if shape.labels and form.classifier is None:
        raise configs.no_classifier(form)
    if base.wrapper:
        theirs = {name: one._replace(theirs=naming.with_wrapper(one.theirs, form)) for name, one in theirs.items()}
    fixed = [key for key in vars(shape) if FIELDS[f"model.{key}"].metadata["rules"].resume is Resume.FIXED]
    odd = [
        f"model.{key}"
        for key in fixed
        if getattr(shape, key) != getattr(base.shape, key) and key not in ("labels", "max_positions")
    ]
    if odd := odd + [lora.stem(name) for name in model.targets if not name.endswith((".kernel", ".table"))]:
        raise InputError(f"A PEFT adapter cannot change {listing(odd)}. Use --merge.")
    if base.run is not None:
        log.warning(
            f"The base is the checkpoint {base.name}. For PEFT, or to use the adapter without that run, "
            "convert the base too, and load the adapter onto it."
        )
    # PEFT adapts a fused tensor whole. The parts that were not adapted get a second factor of 0.
    stems = {_stem(theirs[name]) for name in model.targets}
    targets = lora.find_targets(definition, shape, _with_fused(theirs, stems))
    firsts = {targets[name].a: target.a for name, target in model.targets.items()}
    whole = [weight for name, weight in theirs.items() if name in model.own.arrays]
    inner = {weight.theirs: f"{_stem(weight)}.base_layer.weight" for weight in whole if weight.ours in targets}
    weights = [
        *_factor_weights(theirs, targets),
        *(one._replace(theirs=_PREFIX + inner.get(one.theirs, one.theirs)) for one in whole),
    ]
    rows = {name: info for name, info in lora.new_rows(definition, config.new_rows).items() if name in model.own.arrays}
    tables = [name.removesuffix(lora.NEW_ROWS) for name in rows]
    if odd := [name + lora.NEW_ROWS for name in tables if not lora.is_table(name) or name in targets]:
        raise InputError(f"A PEFT adapter cannot hold {listing(odd)}. Use --merge.")
    row_weights = _new_row_weights(theirs, rows)
    weights += row_weights
    new_ids = list(range(config.first_new_row, config.first_new_row + config.new_rows))
    infos = lora.factors(definition, targets, config.rank) | definition.params | rows
    shapes = {name: info.shape for name, info in infos.items()}
    checked = CheckedSource(model.own, definition, DTYPES[precision][1])

    @functools.cache
    def array(name: str) -> np.ndarray:
        own = firsts.get(name, name)
        index = tuple(slice(0, size) for size in shapes[name])
        return checked.read(own, index) if own in model.own.arrays else np.zeros(shapes[name], np.float32)

    def write(folder: Path) -> None:
        tensors = {
            tensor.name: np.ascontiguousarray(tensor.gather(lambda name, at: array(name)[at]), DTYPES[precision][1])
            for tensor in their_tensors(weights, shapes)
        }
        checked.verify()
        notes = {"format": "pt", **({"labels": json.dumps(shape.labels)} if shape.labels else {})}
        if config.is_quantised:
            notes[_BASE_PRECISION] = "nf4"
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, notes))

    alpha = config.alpha or 2 * config.rank
    # A checkpoint's name is that of the copy that the run holds, which is never pruned as the original may be.
    base_name, revision = hub.split_name(base.name if base.run else base.location)
    adapter_config: JsonObject = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if shape.labels else "CAUSAL_LM" if definition.module_type.causal else None,
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": config.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": config.dropout,
        "use_rslora": config.rslora,
        "target_modules": _target_modules(stems, form, shape, is_wrapped=bool(base.wrapper)),
        "modules_to_save": sorted({weight.theirs.rpartition(".")[0] for weight in whole} - stems) or None,
        "bias": "none",
        "fan_in_fan_out": not all(theirs[name].transposed or lora.is_table(name) for name in targets),
        "inference_mode": True,
    }
    if row_weights:
        layers = [weight.theirs.removesuffix(_NEW_ROWS).rpartition(".")[2] for weight in row_weights]
        adapter_config["trainable_token_indices"] = dict.fromkeys(layers, new_ids)
    return adapter_config, write
