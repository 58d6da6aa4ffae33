"""Writes a model as a legacy checkpoint of Megatron-LM, under Megatron Core's names."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from maxtrn.errors import InputError
from maxtrn.models.transformer import Transformer
from maxtrn.pretrained.foreign.megatron import LEGACY_FILE
from maxtrn.pretrained.foreign.megatron_args import write_args
from maxtrn.pretrained.foreign.torch_writing import Named, Pending, write_torch
from maxtrn.pretrained.shards import DTYPES
from maxtrn.pretrained.source import MEGATRON_TRACKER, ModelSource
from maxtrn.registry import MODELS
from maxtrn.storage.files import JsonObject, write_text

IMPLEMENTATIONS = ("local", "transformer_engine")
_PAD_TO = 128  # The default of --make-vocab-size-divisible-by.
_Entries = Iterator[tuple[str, Pending | None]]


def megatron_writer(
    model: ModelSource, precision: str, tensor: int, stages: int, implementation: str
) -> Callable[[Path], None]:
    """Returns a function that writes `model` in a folder, for `tensor` tensor-parallel ranks and `stages` pipeline
    stages.
    """
    shape = model.shape
    family = model.whole().module_type
    is_ours = any(MODELS.is_built_in(name) and MODELS.get(name) is family for name in MODELS)
    if not (is_ours and issubclass(family, Transformer) and family.causal):
        raise InputError(f"Only a built-in decoder can be written for Megatron-LM, and {shape.name!r} is none.")
    if implementation not in IMPLEMENTATIONS:
        raise InputError(f"--transformer-impl cannot be {implementation!r}. Choose from: {', '.join(IMPLEMENTATIONS)}.")
    for flag, count, key in (
        ("tensor", tensor, "kv_heads"),
        ("tensor", tensor, "mlp_width"),
        ("stage", stages, "layers"),
    ):
        if count < 1 or getattr(shape, key) % count:
            raise InputError(f"--{flag} {count} does not divide model.{key}={getattr(shape, key)}. Choose another.")
    step, samples = model.job or (0, 0)
    dtype = DTYPES[precision][1]
    args = write_args(shape, family) | {
        "padded_vocab_size": -(-shape.vocab_size // (_PAD_TO * tensor)) * _PAD_TO * tensor,
        "make_vocab_size_divisible_by": _PAD_TO,
        "seq_length": model.run["data"]["seq_len"] if model.run else shape.max_positions,
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": stages,
        "expert_model_parallel_size": 1,
        "transformer_impl": implementation,
        "moe_grouped_gemm": False,
        "ckpt_format": "torch",
        "params_dtype": Named(f"torch.{dtype.name}"),
        "bf16": precision == "bf16",
        **({} if samples is None else {"consumed_train_samples": samples}),
    }

    def write(folder: Path) -> None:
        for rank, stage in itertools.product(range(tensor), range(stages)):
            name = f"mp_rank_{rank:02}_{stage:03}" if stages > 1 else f"mp_rank_{rank:02}"
            path = folder / (f"iter_{step:07}" if step else "release") / name / LEGACY_FILE
            path.parent.mkdir(parents=True)
            state = dict(_Shard(model, args, rank).entries(stage))
            content = {"args": Named("argparse.Namespace", args), "checkpoint_version": 3.0, "iteration": step}
            write_torch(path, {**content, "model": state}, dtype)
        write_text(folder / MEGATRON_TRACKER, str(step or "release"))

    return write


class _Shard:
    """What one tensor-parallel rank holds."""

    def __init__(self, model: ModelSource, args: JsonObject, rank: int) -> None:
        self._model = model
        self._args = args
        self._rank = rank
        self._ranks = args["tensor_model_parallel_size"]
        self._arrays = model.arrays

    def entries(self, stage: int) -> _Entries:
        shape = self._model.shape
        stages = self._args["pipeline_model_parallel_size"]
        if stage == 0:
            yield "embedding.word_embeddings.weight", self._table("embedding.table")
            if not shape.rotary_fraction:
                yield "embedding.position_embeddings.weight", self._part("positions.table", ())
        for local in range(count := shape.layers // stages):
            for name, value in self._layer(stage * count + local):
                yield f"decoder.layers.{local}.{name}", value
        if stage == stages - 1:
            yield from self._norm("decoder.final_layernorm.", "norm", ())
            if stages > 1 or not shape.tie_embeddings:
                yield "output_layer.weight", self._table("embedding.table" if shape.tie_embeddings else "head.table")
            yield "output_layer._extra_state", None

    def _layer(self, layer: int) -> _Entries:
        shape = self._model.shape
        at = (layer,)
        block = "layers.block"
        # Transformer Engine keeps a norm in the linear layer that follows it.
        is_fused = self._args["transformer_impl"] != "local"
        first = "self_attention.linear_qkv.layer_norm_" if is_fused else "input_layernorm."
        second = "mlp.linear_fc1.layer_norm_" if is_fused and not shape.experts else "pre_mlp_layernorm."
        yield from self._norm(first, f"{block}.attention_norm", at)
        fused = [f"{block}.attention.{name}" for name in ("query", "key", "value")]
        yield from self._linear("self_attention.linear_qkv", fused, at, -1, shape.kv_heads // self._ranks)
        yield from self._linear("self_attention.linear_proj", [f"{block}.attention.out"], at, -2)
        for name in ("query", "key"):
            yield from self._norm(f"self_attention.{name[0]}_layernorm.", f"{block}.attention.{name}_norm", at)
        yield from self._norm(second, f"{block}.mlp_norm", at)
        if shape.experts:
            yield "mlp.router.weight", _transposed(self._part(f"{block}.mlp.router", at))
        fused = [f"{block}.mlp.{name}" for name in (("gate", "up") if shape.activation == "swiglu" else ("up",))]
        experts: dict[str, tuple[int, ...]] = {
            f"mlp.experts.local_experts.{expert}": (layer, expert) for expert in range(shape.experts)
        }
        for theirs, place in (experts or {"mlp": at}).items():
            yield from self._linear(f"{theirs}.linear_fc1", fused, place, -1)
            yield from self._linear(f"{theirs}.linear_fc2", [f"{block}.mlp.down"], place, -2)

    def _norm(self, theirs: str, ours: str, at: tuple[int, ...]) -> _Entries:
        for leaf, name in (("weight", f"{ours}.scale"), ("bias", f"{ours}.bias")):
            if name in self._arrays:
                yield theirs + leaf, self._part(name, at)

    def _linear(self, theirs: str, ours: list[str], at: tuple[int, ...], axis: int, groups: int = 1) -> _Entries:
        """Our layers `ours`, split along `axis`, and fused along their outputs `groups` times over."""
        kernel = ".kernel" if f"{ours[0]}.kernel" in self._arrays else ""
        for leaf, end, split in (("weight", kernel, axis), ("bias", ".bias", -1 if axis == -1 else None)):
            if ours[0] + end in self._arrays:
                parts = [self._part(name + end, at, split) for name in ours]
                shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
                yield f"{theirs}.{leaf}", _transposed(Pending(shape, functools.partial(_fuse, parts, groups)))
        yield f"{theirs}._extra_state", None

    def _part(self, name: str, at: tuple[int, ...], axis: int | None = None) -> Pending:
        cuts = [slice(0, size) for size in self._arrays[name][len(at) :]]
        if axis is not None:
            size = cuts[axis].stop // self._ranks
            cuts[axis] = slice(self._rank * size, (self._rank + 1) * size)
        shape = tuple(cut.stop - cut.start for cut in cuts)
        index = (*(slice(n, n + 1) for n in at), *cuts)
        return Pending(shape, lambda: self._model.read(name, index).reshape(shape))

    def _table(self, name: str) -> Pending:
        (rows, width) = self._arrays[name]
        size = self._args["padded_vocab_size"] // self._ranks
        start = self._rank * size

        def make() -> np.ndarray:
            padded = np.zeros((size, width), np.float32)
            if start < rows:
                real = self._model.read(name, (slice(start, min(rows, start + size)), slice(0, width)))
                padded[: len(real)] = real
            return padded

        return Pending((size, width), make)


def _fuse(parts: list[Pending], groups: int) -> np.ndarray:
    leading = parts[0].shape[:-1]
    return np.concatenate([part.make().reshape(*leading, groups, -1) for part in parts], -1).reshape(*leading, -1)


def _transposed(tensor: Pending) -> Pending:
    return Pending(tensor.shape[::-1], lambda: tensor.make().T)
