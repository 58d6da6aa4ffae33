"""ROCm's Megatron-LM by its example scripts, or Primus by its launcher, from a `megatron_*` config."""

import re
import shlex
from typing import Any, ClassVar, NamedTuple

from maxtrn.errors import InputError
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.base import Place, ResumePlan, Translation, Trial, downloading, prepending
from maxtrn.tools.validate.frameworks.models import model_and_precision
from maxtrn.tools.validate.frameworks.torchrun import Torchrun


class _Script(NamedTuple):
    """An example script, and its names for the variables that it reads."""

    path: str
    precisions: dict[str, dict[str, Any]]
    steps: str = "TRAIN_ITERS"
    micro: str = "MBS"
    batch: str = "GBS"
    length: str = "SEQ_LENGTH"
    tensor: str = "TP"
    stages: str = "PP"
    needs_file: bool = False  # Its tokenizer is a path, not a name on the Hub.


_ENGINE: dict[str, dict[str, Any]] = {"BF16": {"TE_FP8": 0, "TE_FP4": 0}, "FP8": {"TE_FP8": 1}}
_ENGINE_MX = {**_ENGINE, "MXFP8": {"TE_FP8": 1, "TE_FP8_RECIPE": "mxfp8"}}
_ENGINE_MX["MXFP4"] = {"TE_FP4": 1, "TE_FP4_RECIPE": "mxfp4"}
_NAMED = {name.upper(): {"PR": name} for name in ("bf16", "fp16", "fp8")}
_QWEN3 = {"BF16": _NAMED["BF16"], "FP8": _NAMED["FP8"], "MXFP8": {"PR": "fp8", "FP8_RECIPE": "mxfp8"}}
# By a part of the tokenizer's name.
_SCRIPTS = {
    "llama-3": _Script("llama/train_llama3.sh", _ENGINE_MX, "TOTAL_ITERS", batch="BS"),
    "llama-2": _Script("llama/train_llama2.sh", _ENGINE_MX, "TOTAL_ITERS", batch="BS"),
    "qwen2": _Script("qwen2/train_qwen2.sh", _ENGINE, "TOTAL_ITERS", batch="BS"),
    "qwen3": _Script("qwen3/train_qwen3.sh", _QWEN3, micro="MICRO_BATCH_SIZE", batch="GLOBAL_BATCH_SIZE"),
    "deepseek": _Script("deepseek_v2/train_deepseekv2.sh", _NAMED, needs_file=True),
    "mixtral": _Script(
        "mixtral/train_mixtral_moe.sh", _NAMED, length="SEQLEN", tensor="TP_SIZE", stages="PP_SIZE", needs_file=True
    ),
}


class Megatron(Torchrun):
    name, title = "megatron", "Megatron"
    marks = ("model_params.tokenizer_model", "train_params.tokenizer_model", "config.megatron_root")
    defaults: ClassVar[dict[str, Any]] = {
        **{"micro_batch_size": 2, "global_batch_size": 128, "precision": "BF16", "sequence_length": 8192},
        **{"tensor_parallelism": 1, "pipeline_parallelism": 1, "fsdp": 0, "recompute": 0},
    }

    def __init__(self, config: Block, distributed: bool) -> None:
        super().__init__(config, distributed)
        image = config.block("container").text("image", "")
        self._primus = "primus_root" in self.paths or (self.later and "primus" in image.lower())
        self._cache = self.paths.text("data_cache_dir", "/tmp/megatron-cache")

    def speaker(self, trial: Trial, hosts: int) -> int:
        return hosts - 1

    def _example(self, params: Block) -> _Script:
        tokenizer = params.text("tokenizer_model")
        for part, script in _SCRIPTS.items():
            if part in tokenizer.lower():
                return script
        raise InputError(f"{params.source}: Megatron has no script for {tokenizer}. It has: {', '.join(_SCRIPTS)}.")

    def tokenizer_script(self) -> str | None:
        params = self.params(self.trials[0])
        if self._primus or not self._example(params).needs_file:
            return None
        command = downloading(params.text("tokenizer_model"), f"{self._cache}/{self.model}", "tokenizer.model")
        return "\n".join([*self.prologue(), command])

    def resume_trials(self, plan: ResumePlan, folder: str) -> tuple[Trial, Trial] | None:
        if not self._primus:
            return None
        saving = ["--save", "--save_interval", plan.save_step]
        loading = ["--load", f"{folder}/checkpoints", *["--auto_detect_ckpt_format"] * self.distributed]
        return (
            plan.trial.changed(plan.first_steps, workspace=folder, checkpoint_flags=saving),
            plan.trial.changed(plan.trial.steps, workspace=folder, checkpoint_flags=loading),
        )

    def script(self, trial: Trial, place: Place) -> str:
        shared = {"MASTER_ADDR": self.head(place), "NNODES": place.hosts, "NODE_RANK": place.rank}
        shared |= {"LOG_DIR": f"{place.folder}/node{place.rank}", "DATA_CACHE_PATH": self._cache}
        lines = self._primus_lines(trial, place) if self._primus else self._example_lines(trial)
        return "\n".join([*self.prologue(**shared), 'mkdir -p "$LOG_DIR"', *lines])

    def _example_lines(self, trial: Trial) -> list[str]:
        params = self.params(trial)
        script, precision = self._example(params), params.text("precision").upper().removeprefix("TE_")
        if precision not in script.precisions:
            raise params.refuse("precision", f"one of {', '.join(script.precisions)} for {script.path}")
        file = f"{self._cache}/{self.model}/tokenizer.model"
        variables = {
            **{"MOCK_DATA": 1, "TOKENIZER_MODEL": file if script.needs_file else params.text("tokenizer_model")},
            **{"MODEL_SIZE": params.text("model_size"), script.length: params.whole("sequence_length")},
            **{script.micro: params.whole("micro_batch_size"), script.batch: params.whole("global_batch_size")},
            **{script.tensor: params.whole("tensor_parallelism"), script.stages: params.whole("pipeline_parallelism")},
            **{"FSDP": int(params.flag("fsdp")), "RECOMPUTE": int(params.flag("recompute"))},
            **{script.steps: trial.steps, **script.precisions[precision]},
        }
        words = [f"{name}={value}" for name, value in variables.items()]
        return [
            prepending("LD_LIBRARY_PATH", "/usr/local/lib", f"{self.paths.text('rocm_dir', '') or '/opt/rocm'}/lib"),
            shlex.join(["cd", self.paths.text("megatron_root", "/workspace/Megatron-LM")]),
            shlex.join(["exec", "env", *words, "bash", f"examples/{script.path}"]),
        ]

    def _primus_lines(self, trial: Trial, place: Place) -> list[str]:
        params, gpu = self.params(trial), self.config.text("gpu_name", "") or self.config.text("gpu_arch")
        variables: dict[str, str] = {}
        if re.search("MI3(00|25)X", gpu.upper()):
            variables |= {"PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32": "1", "NVTE_CK_IS_V3_ATOMIC_FP32": "1"}
        if workspace := params.text("workspace", ""):
            # With these three empty, the checkpoints are directly under the workspace.
            variables |= {"PRIMUS_WORKSPACE": workspace, "PRIMUS_TEAM": "", "PRIMUS_USER": "", "PRIMUS_EXP_NAME": ""}
        experiment = f"examples/megatron/configs/{gpu.upper()}/{self.model}-{params.text('precision')}-pretrain.yaml"
        flags = {
            **{"config": experiment, "train_iters": trial.steps, "seq_length": params.whole("sequence_length")},
            **{name: params.whole(name) for name in ("micro_batch_size", "global_batch_size")},
            "tensor_model_parallel_size": params.whole("tensor_parallelism"),
            "pipeline_model_parallel_size": params.whole("pipeline_parallelism"),
        }
        command = [
            *("exec", "env", *(f"{name}={value}" for name, value in variables.items())),
            *("bash", self.paths.text("primus_cli", "runner/primus-cli"), "direct"),
            *("--log_file", f"{place.folder}/node{place.rank}/primus.log", "--", "train", "pretrain"),
            *(word for name, value in flags.items() for word in (f"--{name}", str(value))),
            *params.names("checkpoint_flags"),
            *params.words("primus_cli_overrides"),
        ]
        return [shlex.join(["cd", self.paths.text("primus_root", "/workspace/Primus")]), shlex.join(command)]

    def translate(self, trial: Trial) -> Translation:
        params = self.params(trial)
        settings, refusals = model_and_precision(params.text("model_name"), params.text("precision"))
        fsdp, tensor = params.flag("fsdp"), params.whole("tensor_parallelism")
        settings |= self.batch_settings(params) | {
            **{"mesh.fsdp": -1 if fsdp else 1, "mesh.zero1": not fsdp, "mesh.sequence_parallel": tensor > 1},
            **{"mesh.tensor": tensor, "mesh.stage": params.whole("pipeline_parallelism")},
            "train.remat": "full" if params.flag("recompute") else "none",
            # The scripts' rate, whose decay takes 320,000 steps.
            **{"optimizer.lr": 1e-4, "optimizer.warmup_steps": 0, "optimizer.schedule": "constant"},
        }
        params.skip("model_size")
        return Translation(settings, None, params.unread(), refusals)
