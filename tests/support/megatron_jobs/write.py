"""Has megatron-core train tiny jobs on a CPU, and save each in every form that it can. It made the archives here.

    pip install --no-deps --target FOLDER megatron-core==0.16.1    # And again with 0.13.1.
    PYTHONPATH=FOLDER python tests/support/megatron_jobs/write.py [OUT]

The model, the optimizer and everything in the files are megatron-core's own. Only CUDA is stubbed. Its wheel lacks
`megatron.training`, so `save` below does what `save_checkpoint` does there. Beside each job's checkpoints,
`expected.npz` has what the optimizer held in memory, under maxtrn's names and shapes.
"""

import argparse
import collections
import contextlib
import os
import queue
import re
import sys
import tarfile
import tempfile
import threading
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from megatron.core import __version__, dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.experts import SequentialMLP

WIDTH, HEADS, GROUPS, HEAD_DIM, MLP, ROWS, SEQ_LEN = 8, 4, 2, 4, 12, 32, 32
SAVED_AT, STEPS = 4, 8
PLAIN = ["legacy", "torch_dist"]
BUFFERS = ["legacy", "dp_reshardable", "dp_zero_gather_scatter"]
# `zero` is the distributed optimizer. A job that `learns` has a real loss. The others' gradients are random.
JOBS = {
    "0.16": {
        "llama": {"forms": [*BUFFERS, "fully_reshardable"], "zero": True, "tp": 2, "dp": 2, "learns": True},
        "plain_fp32": {"forms": PLAIN, "tp": 2, "gpt": True},
        "plain_bf16": {"forms": PLAIN, "bf16": True, "pp": 2, "vpp": 2, "layers": 4, "interleaved": True},
        "plain_experts": {"forms": PLAIN, "bf16": True, "ep": 2, "dp": 2, "experts": 4},
        "gpt": {"forms": [*BUFFERS, "fully_reshardable"], "zero": True, "bf16": True, "tp": 2, "pp": 2, "dp": 2}
        | {"gpt": True, "bucket": 300},
        "stages": {"forms": BUFFERS, "zero": True, "bf16": True, "pp": 2, "vpp": 2, "layers": 4, "fused_norms": True},
        "experts": {"forms": [*BUFFERS, "fully_reshardable"], "zero": True, "bf16": True, "tp": 2, "ep": 2, "dp": 2}
        | {"experts": 4},
        "grouped": {"forms": ["dp_reshardable"], "zero": True, "bf16": True, "pp": 2, "ep": 2, "dp": 2, "experts": 4}
        | {"grouped": True},
        "local_experts": {"forms": BUFFERS[:2], "zero": True, "bf16": True, "dp": 2, "experts": 2},
    },
    "0.13": {
        "older": {"forms": ["legacy", "fully_sharded_model_space"], "zero": True} | {"bf16": True, "tp": 2, "dp": 2},
        "older_experts": {"forms": ["fully_sharded_model_space"], "zero": True, "dp": 4, "ep": 2, "experts": 2},
    },
}


class OnCpu(torch.overrides.TorchFunctionMode):
    """Makes on the CPU what is asked for on CUDA, and has tensors say that they are there."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if function is torch.Tensor.type and len(args) == 1 else result


def stub_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_stream = mock.Mock()
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    OnCpu().__enter__()


class NormThenLinear(tensor_parallel.ColumnParallelLinear):
    """Has its norm's scale before its own weights, as Transformer Engine's `LayerNormLinear` does. It is never run."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._parameters = {"layer_norm_weight": torch.nn.Parameter(torch.ones(WIDTH)), **self._parameters}


def group_experts():
    """Lists all the experts' first matrices before any second one, as Transformer Engine's grouped experts do."""

    def named_modules(*args, **kwargs):
        return sorted(torch.nn.Module.named_modules(*args, **kwargs), key=lambda pair: pair[0].endswith("fc2"))

    SequentialMLP.named_modules = named_modules


def arguments(job):
    """The job as Megatron-LM's arguments."""
    is_gpt = bool(job.gpt)
    return argparse.Namespace(
        **{"num_layers": job.layers or 2, "hidden_size": WIDTH, "ffn_hidden_size": MLP, "kv_channels": HEAD_DIM}
        | {"num_attention_heads": HEADS, "group_query_attention": True, "num_query_groups": GROUPS}
        | {"vocab_size": ROWS if job.learns else ROWS - 3, "max_position_embeddings": SEQ_LEN}
        | {"normalization": "LayerNorm" if is_gpt else "RMSNorm", "swiglu": not is_gpt, "add_bias_linear": is_gpt}
        | {"position_embedding_type": "learned_absolute" if is_gpt else "rope", "qk_layernorm": bool(job.interleaved)}
        | {"untie_embeddings_and_output_weights": not is_gpt, "rotary_interleaved": bool(job.interleaved)}
        | {"num_experts": job.experts, "hidden_dropout": 0.0, "attention_dropout": 0.0, "bf16": bool(job.bf16)}
        | {"tensor_model_parallel_size": job.tp or 1, "pipeline_model_parallel_size": job.pp or 1}
        | {"expert_model_parallel_size": job.ep or 1, "expert_tensor_parallel_size": job.tp or 1}
        | {"optimizer": "adam", "use_distributed_optimizer": bool(job.zero), "consumed_train_samples": 8 * SAVED_AT}
    )


def build(job, args):
    """The rank's model, in one chunk for each virtual stage, and its optimizer."""
    dtype = torch.bfloat16 if job.bf16 else torch.float32
    shared = "num_layers hidden_size ffn_hidden_size kv_channels num_attention_heads num_query_groups normalization "
    shared += "add_bias_linear qk_layernorm rotary_interleaved hidden_dropout attention_dropout bf16"
    config = TransformerConfig(
        **{key: value for key, value in vars(args).items() if key in shared.split() or key.endswith("parallel_size")},
        virtual_pipeline_model_parallel_size=job.vpp,
        num_moe_experts=job.experts,
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        use_cpu_initialization=True,
        init_method_std=0.2,
    )
    spec = get_gpt_layer_local_spec(job.experts, qk_layernorm=args.qk_layernorm, normalization=args.normalization)
    if job.fused_norms:
        parts = spec.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = IdentityOp
        parts.self_attention.submodules.linear_qkv = parts.mlp.submodules.linear_fc1 = NormThenLinear
    if job.grouped:
        group_experts()
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=bool(job.zero),
        overlap_grad_reduce=bool(job.bucket),
        bucket_size=job.bucket,
    )
    chunks = []
    for turn in range(job.vpp) if job.vpp else [None]:
        torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank() + 10 * (turn or 0))
        where = {"ignore_virtual": False, "vp_stage": turn}
        model = GPTModel(
            config,
            spec,
            ROWS,
            SEQ_LEN,
            pre_process=parallel_state.is_pipeline_first_stage(**where),
            post_process=parallel_state.is_pipeline_last_stage(**where),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            vp_stage=turn,
        )
        chunks.append(DistributedDataParallel(config, ddp, Float16Module(config, model) if job.bf16 else model))
    settings = {"lr": 0.02, "min_lr": 0.002, "weight_decay": 0.1, "adam_beta2": 0.95, "clip_grad": 1.0}
    precision = {"bf16": args.bf16, "params_dtype": dtype, "use_distributed_optimizer": bool(job.zero)}
    return chunks, get_megatron_optimizer(OptimizerConfig(**settings, **precision), chunks)


def bare(chunk):
    return getattr(chunk.module, "module", chunk.module)


def named(chunks):
    """The rank's parameters, with layers and experts numbered as in the whole model."""
    for model in map(bare, chunks):
        for name, parameter in model.named_parameters():
            if found := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
                layer = model.decoder.layers[int(found[1])]
                name = f"decoder.layers.{layer.layer_number - 1}.{found[2]}"
                if found := re.search(r"local_experts\.(\d+)", name):
                    name = name.replace(found[0], str(layer.mlp.local_expert_indices[int(found[1])]))
            is_copy = name == "output_layer.weight" and model.share_embeddings_and_output_weights
            yield "embedding.word_embeddings.weight" if is_copy else name, parameter


def take_step(job, chunks, optimizer, step):
    """Returns the loss. Every row of every batch is the same, so no order of the data matters."""
    optimizer.zero_grad()
    for chunk in chunks:
        chunk.zero_grad_buffer()
    loss = torch.zeros(())
    if job.learns:
        row = (torch.arange(SEQ_LEN + 1)[None] % SEQ_LEN) ** 2 // 3 % ROWS
        later = torch.ones(1, 1, SEQ_LEN, SEQ_LEN, dtype=torch.bool).triu(1)
        loss = chunks[0](row[:, :-1], torch.arange(SEQ_LEN)[None], later, labels=row[:, 1:]).mean()
        loss.backward()
        finalize_model_grads(chunks)
    else:
        for name, parameter in named(chunks):
            shard = parallel_state.get_tensor_model_parallel_rank() if split_axis(name) is not None else 0
            torch.manual_seed(zlib.crc32(f"{name} {shard} {step}".encode()))
            parameter.main_grad.copy_(torch.randn(parameter.shape))
    optimizer.step()
    return loss.item()


def save(job, args, chunks, optimizer, form, folder):
    path = folder / form / f"iter_{SAVED_AT:07}"
    path.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    state = {"args": args, "checkpoint_version": 3.0, "iteration": SAVED_AT}
    models = {f"model{turn}" if job.vpp else "model": bare(chunk) for turn, chunk in enumerate(chunks)}
    if form == "legacy":
        name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}" if job.pp else ""
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}" if job.ep else ""
        (path / name).mkdir(exist_ok=True)
        if job.zero:
            optimizer.save_parameter_state(path / name / "distrib_optim.pt")
        if parallel_state.get_expert_data_parallel_rank() == 0:
            state |= {key: model.state_dict_for_save_checkpoint() for key, model in models.items()}
            torch.save({**state, "optimizer": optimizer.state_dict()}, path / name / "model_optim_rng.pt")
    else:
        metadata = {"distrib_optim_sharding_type": form} if job.zero else {}
        metadata |= {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        state |= {key: model.sharded_state_dict(metadata=metadata) for key, model in models.items()}
        how = {"sharding_type": form} if __version__.startswith("0.13") else {"metadata": metadata}
        state["optimizer"] = optimizer.sharded_state_dict(state, **how)
        dist_checkpointing.save(state, str(path))
    (path.parent / "latest_checkpointed_iteration.txt").write_text(str(SAVED_AT))


def in_memory(chunks, optimizer):
    """Yields this rank's part of each parameter's state, as (kind, name, tensor rank, shape, start, values)."""
    rank = parallel_state.get_tensor_model_parallel_rank()
    for name, parameter in named(chunks):
        for one in optimizer.chained_optimizers:
            main, start = getattr(parameter, "main_param", parameter), 0
            if hasattr(one, "model_param_group_index_map"):
                if parameter not in one.model_param_group_index_map:
                    continue
                group, place = one.model_param_group_index_map[parameter]
                main = one.optimizer.param_groups[group]["params"][place]
                start = one._get_model_param_range_map(parameter)["param"].start
            if state := one.optimizer.state.get(main):
                for kind, values in (("first", state["exp_avg"]), ("second", state["exp_avg_sq"]), ("weights", main)):
                    yield kind, name, rank, tuple(parameter.shape), start, values.detach().numpy().ravel().copy()


def split_axis(name):
    if re.search(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$", name):
        return 0
    return 1 if re.search(r"(linear_proj|linear_fc2)\.weight$", name) else None


def as_ours(name, shards, args):
    """Returns the arrays of maxtrn's that a parameter holds, given its shards by tensor rank."""
    axis = split_axis(name)
    whole = shards[0] if axis is None else np.concatenate(shards, axis)
    leaf = "bias" if name.endswith("bias") else "scale" if "norm" in name else "kernel"
    halves = np.r_[0:HEAD_DIM:2, 1:HEAD_DIM:2] if args.rotary_interleaved else np.arange(HEAD_DIM)
    ending = "" if ".experts." in name or "router" in name else f".{leaf}"
    if found := re.search(r"([qk])_layernorm", name):
        return {f"attention.{'query' if found[1] == 'q' else 'key'}_norm.scale": whole[halves]}
    if "norm" in name:
        place = "" if "final" in name else "attention_" if re.search("input_|qkv", name) else "mlp_"
        return {f"{place}norm.{leaf}": whole}
    if "linear_qkv" in name:
        heads = whole.reshape(GROUPS, -1, HEAD_DIM, *whole.shape[1:])
        parts = {"query": heads[:, :-2][:, :, halves], "key": heads[:, -2][:, halves], "value": heads[:, -1]}
        return {f"attention.{key}.{leaf}": part.reshape(-1, *whole.shape[1:]).T for key, part in parts.items()}
    if "linear_fc1" in name and args.swiglu:
        gate, up = (np.concatenate(part) for part in zip(*(np.split(shard, 2) for shard in shards), strict=True))
        return {f"mlp.gate{ending}": gate.T, f"mlp.up{ending}": up.T}
    matrices = {"linear_proj": "attention.out", "linear_fc1": "mlp.up", "linear_fc2": "mlp.down"}
    for theirs, ours in (matrices | {"router": "mlp.router"}).items():
        if theirs in name:
            return {ours + ending: whole.T}
    if "position" in name:
        return {"positions.table": whole}
    return {"embedding.table" if "word" in name else "head.table": whole[: args.vocab_size]}


def expected(parts, args):
    """Joins what `in_memory` gave on every rank."""
    shards = collections.defaultdict(dict)
    for kind, name, rank, shape, start, values in parts:
        shard = shards[kind, name].setdefault(rank, np.full(shape, np.nan, np.float32))
        shard.ravel()[start : start + len(values)] = values
    stacks = collections.defaultdict(dict)
    for (kind, name), by_rank in shards.items():
        at = tuple(map(int, re.findall(r"\.(\d+)(?=\.)", name)))  # The layer, and the expert.
        for ours, array in as_ours(name, [by_rank[rank] for rank in sorted(by_rank)], args).items():
            stacks[f"{kind}/{'layers.block.' * bool(at)}{ours}"][at] = array
    arrays = {}
    for key, stack in stacks.items():
        stacked = np.stack([stack[at] for at in sorted(stack)])
        arrays[key] = stacked.reshape(*(last + 1 for last in max(stack)), *stacked.shape[1:])
    return arrays


def run_rank(rank, ranks, job, folder, store):
    stub_cuda()
    torch.set_num_threads(1)
    # Threads write the files. A process that is forked from one with threads can hang.
    filesystem_async._results_queue = queue.Queue()
    threading.Thread.pid = None
    threads = mock.Mock(Process=threading.Thread, Queue=queue.Queue, JoinableQueue=queue.Queue)
    filesystem_async.mp = async_utils.mp = mock.Mock(get_context=lambda _: threads)
    np.product = np.prod  # 0.13 was written for NumPy 1.
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(job.tp or 1, job.pp or 1, job.vpp, expert_model_parallel_size=job.ep or 1)
    args = arguments(job)
    chunks, optimizer = build(job, args)
    schedule = OptimizerParamScheduler(optimizer, 0, 0.02, 0.002, 2, STEPS, "cosine", 0.1, 0.1, STEPS, "constant")
    losses, parts = [], [None] * ranks
    for step in range(1, STEPS + 1):
        losses.append(take_step(job, chunks, optimizer, step))
        schedule.step(1)
        if step == SAVED_AT:
            torch.distributed.all_gather_object(parts, list(in_memory(chunks, optimizer)))
            for form in job.forms:
                save(job, args, chunks, optimizer, form, folder)
    if rank == 0:
        np.savez(folder / "expected.npz", losses=losses, **expected([one for part in parts for one in part], args))
    torch.distributed.barrier()


class Job(dict):
    __getattr__ = dict.get


def main(out):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    release = __version__.rpartition(".")[0]
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(out / f"{release}.tar.xz", "w:xz") as archive:
        for name, settings in JOBS[release].items():
            job, folder = Job(settings), Path(scratch, name)
            ranks = (job.tp or 1) * (job.pp or 1) * (job.dp or 1)
            options = (ranks, job, folder, f"{folder}.store")
            torch.multiprocessing.start_processes(run_rank, options, ranks, start_method="fork")
            archive.add(folder, name)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent))
