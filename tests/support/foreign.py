"""Checkpoints laid out as NxD, NNM and Megatron-LM lay theirs out, from a model of Transformers, by `torch.save`."""

import argparse
import collections
import contextlib
import re
import sys
import types
from unittest import mock

import torch

NXDT_TAG = "llama--step=5-consumed_samples=160.0.ckpt"
_XSER = "torch_xla.utils.serialization"


@contextlib.contextmanager
def tensor_reference(module=_XSER):
    """xser's class, which pickle looks up by its module's name."""
    kind = type("TensorReference", (), {"__module__": module, "__init__": lambda self, tid: setattr(self, "tid", tid)})
    parts = module.split(".")
    modules = {".".join(parts[:end]): types.ModuleType(".".join(parts[:end])) for end in range(1, len(parts) + 1)}
    modules[module].TensorReference = kind
    with mock.patch.dict(sys.modules, modules):
        yield kind


def save(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def save_xser(state, path, wrap=lambda state: state, only="", module=_XSER):
    with tensor_reference(module) as reference:
        save(wrap({name: reference(tid) for tid, name in enumerate(state)}), path)
    save(
        {tid: {"dtype": x.dtype, "shape": x.shape} for tid, x in enumerate(state.values())},
        path.with_name(f"{path.name}.info.pt"),
    )
    for tid, (name, tensor) in enumerate(state.items()):
        if only in name:
            save(tensor.clone(), path.with_name(f"{path.name}.tensors") / f"tensor_{tid}.pt")


def by_layer(model):
    """What lies outside the layers, and each layer's own tensors."""
    outer, layers = {}, collections.defaultdict(dict)
    for name, tensor in model.state_dict().items():
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        (layers[int(found[1])] if found else outer)[found[2] if found else name] = tensor
    return outer, [layers[at] for at in range(len(layers))]


def replicated(q, k, v, o, groups, copies, chip):
    """As `GQAQKVColumnParallelLinear` holds them. Each query head stays with a copy of its own key head."""
    slots = [(g, c) for c in range(copies) for g in range(groups)]
    slots = slots if chip == "trn1" else sorted(slots)
    queries, outputs = q.chunk(groups * copies), o.chunk(groups * copies, 1)
    return (
        torch.cat([queries[g * copies + c] for g, c in slots]),
        *(torch.cat([x.chunk(groups)[g] for g, _ in slots]) for x in (k, v)),
        torch.cat([outputs[g * copies + c] for g, c in slots], 1),
    )


def hf_layer(layer, config, tp, rank, ep=1, ep_rank=0, qkv="weight_qkv", copies=1, chip="trn1", fused=True):
    def part(x, axis=0):
        return x.chunk(tp, axis)[rank]

    attention = (layer[f"self_attn.{letter}_proj.weight"] for letter in "qkvo")
    q, k, v, o = replicated(*attention, config.num_key_value_heads, copies, chip)
    state = {name: x for name, x in layer.items() if "layernorm" in name}
    state |= {"self_attn.o_proj.weight": part(o, 1), "self_attn.rotary_emb.inv_freq": torch.ones(4)}
    if "{}" in qkv:
        state |= {f"self_attn.{qkv.format(letter)}": part(x) for letter, x in zip("qkv", (q, k, v), strict=True)}
    else:
        state[f"self_attn.qkv_proj.{qkv}"] = torch.cat([part(q), part(k), part(v)])
    if "mlp.gate.weight" in layer:
        gate, up = layer["mlp.experts.gate_up_proj"].chunk(ep)[ep_rank].mT.chunk(2, 2)
        down = layer["mlp.experts.down_proj"].chunk(ep)[ep_rank].mT
        return state | {
            "mlp.router.linear_router.weight": layer["mlp.gate.weight"],
            "mlp.expert_mlps.mlp_op.gate_up_proj.weight": torch.cat([part(gate, 2), part(up, 2)], 2),
            "mlp.expert_mlps.mlp_op.down_proj.weight": part(down, 1),
        }
    gate, up = part(layer["mlp.gate_proj.weight"]), part(layer["mlp.up_proj.weight"])
    apart = {"mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up}
    state |= {"mlp.gate_up_proj.weight": torch.cat([gate, up])} if fused else apart
    return state | {"mlp.down_proj.weight": part(layer["mlp.down_proj.weight"], 1)}


def interleave(parts, groups):
    return torch.cat([part.chunk(groups)[group] for group in range(groups) for part in parts])


def megatron_layer(layer, config, tp, rank, ep=1, ep_rank=0, core=False, fused=True, grouped=False):
    """With Megatron Core's names and Transformer Engine's norms, or with the names from before Core."""

    def part(x, axis=0):
        return x.chunk(tp, axis)[rank]

    q, k, v, o = (layer[f"self_attn.{letter}_proj.weight"] for letter in "qkvo")
    groups, norms = config.num_key_value_heads, ("input_layernorm.weight", "post_attention_layernorm.weight")
    if core:
        state = {
            "self_attention.linear_qkv.layer_norm_weight": layer[norms[0]],
            "self_attention.linear_qkv.weight": part(interleave((q, k, v), groups)),
            "self_attention.linear_qkv._extra_state": torch.zeros(3, dtype=torch.uint8),
            "self_attention.linear_proj.weight": part(o, 1),
        }
        if "self_attn.q_proj.bias" in layer:
            biases = [layer[f"self_attn.{letter}_proj.bias"] for letter in "qkv"]
            state["self_attention.linear_qkv.bias"] = part(interleave(biases, groups))
        if "self_attn.q_norm.weight" in layer:
            state |= {f"self_attention.{c}_layernorm.weight": layer[f"self_attn.{c}_norm.weight"] for c in "qk"}
    else:
        state = {name: layer[name] for name in norms} | {"self_attention.dense.weight": part(o, 1)}
        if groups == config.num_attention_heads:
            state["self_attention.query_key_value.weight"] = part(interleave((q, k, v), groups))
        else:
            state["self_attention.query.weight"] = part(q)
            state["self_attention.key_value.weight"] = part(interleave((k, v), groups))
    if "mlp.gate.weight" in layer and not core:
        mixture = hf_layer(layer, config, tp, rank, ep, ep_rank)
        return state | {name.replace("mlp.", "mlp.moe.", 1): x for name, x in mixture.items() if name[:3] == "mlp"}
    if "mlp.gate.weight" in layer:
        state |= {"pre_mlp_layernorm.weight": layer[norms[1]], "mlp.router.weight": layer["mlp.gate.weight"]}
        own = (layer[f"mlp.experts.{name}"].chunk(ep)[ep_rank] for name in ("gate_up_proj", "down_proj"))
        for at, (first, second) in enumerate(zip(*own, strict=True)):
            name = (
                f"mlp.experts.linear_fc{{}}.weight{at}"
                if grouped
                else f"mlp.experts.local_experts.{at}.linear_fc{{}}.weight"
            )
            state |= {name.format(1): torch.cat([part(x) for x in first.chunk(2)]), name.format(2): part(second, 1)}
        return state
    gate, up, down = (part(layer[f"mlp.{name}_proj.weight"], int(name == "down")) for name in ("gate", "up", "down"))
    if core:
        state |= {"mlp.linear_fc1.layer_norm_weight": layer[norms[1]], "mlp.linear_fc1.weight": torch.cat([gate, up])}
        return state | {"mlp.linear_fc2.weight": down}
    apart = {"mlp.dense_h_to_4h.weight": gate, "mlp.dense_h_to_4h_2.weight": up}
    state |= {"mlp.dense_h_to_4h.weight": torch.cat([gate, up])} if fused else apart
    return state | {"mlp.dense_4h_to_h.weight": down}


# The embedding, the layers, the last norm and the head.
HF = "model.embed_tokens", "model.layers", "model.norm", "lm_head"
NXDT = tuple(
    f"language_model.{name}"
    for name in ("embedding.word_embeddings", "encoder.layers", "encoder.final_layernorm", "output_layer")
)
NNM = (*(f"model.{name}" for name in NXDT[:3]), "model.word_embeddings")
CORE = "embedding.word_embeddings", "decoder.layers", "decoder.final_layernorm", "output_layer"


def stage_state(model, names, tp, rank, stage=0, stages=1, local=False, **options):
    """One rank's tensors in one of `stages` stages, virtual ones counted. The vocabulary is padded."""
    outer, layers = by_layer(model)

    def table(x):
        return torch.cat([x, torch.full((-len(x) % (8 * tp), x.shape[1]), 9.0, dtype=x.dtype)]).chunk(tp)[rank]

    state, count = collections.OrderedDict(), len(layers) // stages
    if stage == 0:
        state[f"{names[0]}.weight"] = table(outer["model.embed_tokens.weight"])
    for at in range(stage * count, (stage + 1) * count):
        layer = (hf_layer if names is HF else megatron_layer)(layers[at], model.config, tp, rank, **options)
        state |= {f"{names[1]}.{at % count if local else at}.{name}": x for name, x in layer.items()}
    if stage == stages - 1:
        state[f"{names[2]}.weight"] = outer["model.norm.weight"]
        state[f"{names[3]}.weight"] = table(outer["lm_head.weight"])
    return state


def write_nxd(model, folder, tp=2, pp=1, ep=1, xser=False, names=HF, edit=lambda state, rank: state, **options):
    """A checkpoint of NxD Training at step 5, in `folder`."""
    tag = folder / NXDT_TAG
    for rank, stage, ep_rank in ((t, p, e) for t in range(tp) for p in range(pp) for e in range(ep)):
        state = edit(stage_state(model, names, tp, rank, stage, pp, ep=ep, ep_rank=ep_rank, **options), rank)
        path = tag / f"model/dp_rank_00{f'_ep_rank_{ep_rank:02}' * (ep > 1)}_tp_rank_{rank:02}_pp_rank_{stage:02}.pt"
        save_xser(state, path, only="expert_mlps" * bool(ep_rank)) if xser else save(state, path)
    save({"epoch": 0, "global_step": 5, "lr_schedulers": [{"last_epoch": 5}]}, tag / "user_content.pt")
    for mark in ("checkpoint", "done"):
        (tag / mark).write_text("1")
    return tag


def write_nnm(model, folder, tp=2, pp=2, name="model_optim_rng.ckpt", xser=False, **options):
    for rank, stage in ((t, p) for t in range(tp) for p in range(pp)):
        state = stage_state(model, NNM, tp, rank, stage, pp, local=True, **options)
        path = folder / (f"tp_rank_{rank:02}_pp_rank_{stage:03}" if pp > 1 else f"mp_rank_{rank:02}") / name
        content = {"global_step": 7, "pytorch-lightning_version": "1.9.5"}
        if xser:
            module = "nemo.collections.nlp.parts.serialization"
            save_xser(state, path, lambda state, content=content: {**content, "state_dict": state}, module=module)
        else:
            save({**content, "state_dict": state}, path)
    return folder


def megatron_args(config, **more):
    return argparse.Namespace(
        **{"num_layers": config.num_hidden_layers, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
        | {"group_query_attention": True, "num_query_groups": 2, "vocab_size": 263, "max_position_embeddings": 64}
        | {"normalization": "RMSNorm", "norm_epsilon": config.rms_norm_eps, "swiglu": True, "add_bias_linear": False}
        | {"position_embedding_type": "rope", "rotary_base": config.rope_parameters["rope_theta"]}
        | {"untie_embeddings_and_output_weights": not config.tie_word_embeddings, "params_dtype": torch.bfloat16}
        | {"consumed_train_samples": 72, **more}
    )


def write_legacy(model, folder, tp=2, pp=1, vpp=1, ep=1, args=None, edit=lambda state: state, **options):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    for rank, stage, ep_rank in ((t, p, e) for t in range(tp) for p in range(pp) for e in range(ep)):
        content = {
            "args": megatron_args(model.config, **sizes, **args or {}),
            "checkpoint_version": 3.0,
            "iteration": 9,
        }
        for turn in range(vpp):
            where = {"stage": turn * pp + stage, "stages": pp * vpp, "ep": ep, "ep_rank": ep_rank}
            state = stage_state(model, CORE, tp, rank, local=True, core=True, **where, **options)
            content[f"model{turn}" if vpp > 1 else "model"] = edit(state)
        name = f"mp_rank_{rank:02}" + f"_{stage:03}" * (pp > 1) + f"_{ep_rank:03}" * (ep > 1)
        save(content, folder / "iter_0000009" / name / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("9\n")
    return folder
