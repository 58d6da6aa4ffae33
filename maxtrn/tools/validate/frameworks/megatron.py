"""Runs ROCm's Megatron-LM by its example scripts, or Primus by its launcher, from a `megatron_*` config."""

import re
import shlex
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from maxtrn.config.dialects.yaml_files import Tree
from maxtrn.errors import InputError
from maxtrn.tools.validate.config_section import ConfigSection
from maxtrn.tools.validate.frameworks import bash
from maxtrn.tools.validate.frameworks.base import CellConfig, HostContext, ResumeCheck, Translation
from maxtrn.tools.validate.frameworks.models import model_and_precision
from maxtrn.tools.validate.frameworks.torchrun import TorchrunFramework, batch_settings

# For each precision that a script supports, the environment variables that select it.
_Precisions = Mapping[str, Mapping[str, int | str]]


class _ExampleScript(NamedTuple):
    """One of Megatron's example scripts, and its names for the environment variables that it reads."""

    path: str
    precisions: _Precisions
    steps: str = "TRAIN_ITERS"
    micro_batch: str = "MBS"
    global_batch: str = "GBS"
    seq_len: str = "SEQ_LENGTH"
    tensor: str = "TP"
    pipeline: str = "PP"
    needs_tokenizer_file: bool = False  # It takes the path of a tokenizer, and not a name on the Hub.


# These scripts set the precision through Transformer Engine's variables.
_TE: _Precisions = {"BF16": {"TE_FP8": 0, "TE_FP4": 0}, "FP8": {"TE_FP8": 1}}
_TE_WITH_MX: _Precisions = {
    **_TE,
    "MXFP8": {"TE_FP8": 1, "TE_FP8_RECIPE": "mxfp8"},
    "MXFP4": {"TE_FP4": 1, "TE_FP4_RECIPE": "mxfp4"},
}
# These take its name in the variable PR.
_PR: _Precisions = {"BF16": {"PR": "bf16"}, "FP16": {"PR": "fp16"}, "FP8": {"PR": "fp8"}}
_PR_WITH_MX: _Precisions = {"BF16": {"PR": "bf16"}, "FP8": {"PR": "fp8"}, "MXFP8": {"PR": "fp8", "FP8_RECIPE": "mxfp8"}}
# A script is chosen by a part of the tokenizer's name.
_SCRIPTS = {
    "llama-3": _ExampleScript("llama/train_llama3.sh", _TE_WITH_MX, steps="TOTAL_ITERS", global_batch="BS"),
    "llama-2": _ExampleScript("llama/train_llama2.sh", _TE_WITH_MX, steps="TOTAL_ITERS", global_batch="BS"),
    "qwen2": _ExampleScript("qwen2/train_qwen2.sh", _TE, steps="TOTAL_ITERS", global_batch="BS"),
    "qwen3": _ExampleScript(
        "qwen3/train_qwen3.sh", _PR_WITH_MX, micro_batch="MICRO_BATCH_SIZE", global_batch="GLOBAL_BATCH_SIZE"
    ),
    "deepseek": _ExampleScript("deepseek_v2/train_deepseekv2.sh", _PR, needs_tokenizer_file=True),
    "mixtral": _ExampleScript(
        "mixtral/train_mixtral_moe.sh",
        _PR,
        seq_len="SEQLEN",
        tensor="TP_SIZE",
        pipeline="PP_SIZE",
        needs_tokenizer_file=True,
    ),
}


class Megatron(TorchrunFramework):
    """It runs Primus if the config has `primus_root`, or names a Primus image in the new layout."""

    name = "megatron"
    title = "Megatron"
    identifying_keys = ("model_params.tokenizer_model", "train_params.tokenizer_model", "config.megatron_root")
    default_params: ClassVar[Tree] = {
        "micro_batch_size": 2,
        "global_batch_size": 128,
        "precision": "BF16",
        "sequence_length": 8192,
        "tensor_parallelism": 1,
        "pipeline_parallelism": 1,
        "fsdp": 0,
        "recompute": 0,
    }

    def __init__(self, config: ConfigSection, distributed: bool) -> None:
        super().__init__(config, distributed)
        image = config.section("container").text("image", "")
        self._is_primus = "primus_root" in self.paths or (self.is_new_layout and "primus" in image.lower())
        self._cache = self.paths.text("data_cache_dir", "/tmp/megatron-cache")

    def logging_host(self, cell: CellConfig, host_count: int) -> int:
        return host_count - 1

    def tokenizer_script(self) -> str | None:
        params = self.params(self.cells[0])
        if self._is_primus or not _find_script(params).needs_tokenizer_file:
            return None
        command = bash.download(params.text("tokenizer_model"), f"{self._cache}/{self.model}", "tokenizer.model")
        return "\n".join([*self.prologue(), command])

    def resume_cells(self, check: ResumeCheck, folder: str) -> tuple[CellConfig, CellConfig] | None:
        if not self._is_primus:
            return None
        save_flags = ["--save", "--save_interval", check.save_step]
        load_flags = ["--load", f"{folder}/checkpoints"]
        if self.distributed:
            load_flags.append("--auto_detect_ckpt_format")
        return (
            check.cell.updated(check.first_steps, workspace=folder, checkpoint_flags=save_flags),
            check.cell.updated(check.cell.steps, workspace=folder, checkpoint_flags=load_flags),
        )

    def script(self, cell: CellConfig, host: HostContext) -> str:
        prologue = self.prologue(
            MASTER_ADDR=self.master_address(host),
            NNODES=host.host_count,
            NODE_RANK=host.rank,
            LOG_DIR=f"{host.folder}/node{host.rank}",
            DATA_CACHE_PATH=self._cache,
        )
        lines = self._primus_lines(cell, host) if self._is_primus else self._example_lines(cell)
        return "\n".join([*prologue, 'mkdir -p "$LOG_DIR"', *lines])

    def _example_lines(self, cell: CellConfig) -> list[str]:
        params = self.params(cell)
        script = _find_script(params)
        precision = params.text("precision").upper().removeprefix("TE_")
        if precision not in script.precisions:
            raise params.invalid("precision", f"one of {', '.join(script.precisions)} for {script.path}")
        tokenizer_file = f"{self._cache}/{self.model}/tokenizer.model"
        variables = {
            "MOCK_DATA": 1,
            "TOKENIZER_MODEL": tokenizer_file if script.needs_tokenizer_file else params.text("tokenizer_model"),
            "MODEL_SIZE": params.text("model_size"),
            script.seq_len: params.integer("sequence_length"),
            script.micro_batch: params.integer("micro_batch_size"),
            script.global_batch: params.integer("global_batch_size"),
            script.tensor: params.integer("tensor_parallelism"),
            script.pipeline: params.integer("pipeline_parallelism"),
            "FSDP": int(params.boolean("fsdp")),
            "RECOMPUTE": int(params.boolean("recompute")),
            script.steps: cell.steps,
            **script.precisions[precision],
        }
        assignments = [f"{name}={value}" for name, value in variables.items()]
        rocm = self.paths.text("rocm_dir", "") or "/opt/rocm"
        return [
            bash.prepend_path("LD_LIBRARY_PATH", "/usr/local/lib", f"{rocm}/lib"),
            shlex.join(["cd", self.paths.text("megatron_root", "/workspace/Megatron-LM")]),
            shlex.join(["exec", "env", *assignments, "bash", f"examples/{script.path}"]),
        ]

    def _primus_lines(self, cell: CellConfig, host: HostContext) -> list[str]:
        params = self.params(cell)
        gpu = (self.config.text("gpu_name", "") or self.config.text("gpu_arch")).upper()
        command = ["exec", "env"]
        if re.search("MI3(00|25)X", gpu):
            command += ["PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32=1", "NVTE_CK_IS_V3_ATOMIC_FP32=1"]
        if workspace := params.text("workspace", ""):
            # With the last three empty, the checkpoints are directly under the workspace.
            command += [f"PRIMUS_WORKSPACE={workspace}", "PRIMUS_TEAM=", "PRIMUS_USER=", "PRIMUS_EXP_NAME="]
        command += ["bash", self.paths.text("primus_cli", "runner/primus-cli"), "direct"]
        command += ["--log_file", f"{host.folder}/node{host.rank}/primus.log", "--", "train", "pretrain"]
        flags = {
            "config": f"examples/megatron/configs/{gpu}/{self.model}-{params.text('precision')}-pretrain.yaml",
            "train_iters": cell.steps,
            "seq_length": params.integer("sequence_length"),
            "micro_batch_size": params.integer("micro_batch_size"),
            "global_batch_size": params.integer("global_batch_size"),
            "tensor_model_parallel_size": params.integer("tensor_parallelism"),
            "pipeline_model_parallel_size": params.integer("pipeline_parallelism"),
        }
        for name, value in flags.items():
            command += [f"--{name}", str(value)]
        command += params.text_list("checkpoint_flags")
        command += params.arguments("primus_cli_overrides")
        return [shlex.join(["cd", self.paths.text("primus_root", "/workspace/Primus")]), shlex.join(command)]

    def translate(self, cell: CellConfig) -> Translation:
        params = self.params(cell)
        settings, refusals = model_and_precision(params.text("model_name"), params.text("precision"))
        uses_fsdp = params.boolean("fsdp")
        tensor = params.integer("tensor_parallelism")
        settings |= batch_settings(params)
        settings |= {
            "mesh.fsdp": -1 if uses_fsdp else 1,
            "mesh.zero1": not uses_fsdp,
            "mesh.sequence_parallel": tensor > 1,
            "mesh.tensor": tensor,
            "mesh.stage": params.integer("pipeline_parallelism"),
            "train.remat": "full" if params.boolean("recompute") else "none",
            # This is the scripts' rate. Its decay takes 320,000 steps, so it is all but constant here.
            "optimizer.lr": 1e-4,
            "optimizer.warmup_steps": 0,
            "optimizer.schedule": "constant",
        }
        params.mark_read("model_size")
        return Translation(settings, None, params.unread(), refusals)


def _find_script(params: ConfigSection) -> _ExampleScript:
    tokenizer = params.text("tokenizer_model")
    for part, script in _SCRIPTS.items():
        if part in tokenizer.lower():
            return script
    raise InputError(f"{params.source}: Megatron has no script for {tokenizer}. It has: {', '.join(_SCRIPTS)}.")
