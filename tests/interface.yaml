# The commands, flags, config keys and Python names that users rely on. Written by `make interface`.
#   is       its kind, which stays          order   positional arguments, which may grow at the end
#   default  its default's type, likewise   takes   names, types or counts of values, which may grow
#   needs    what is required: may shrink   only    the values allowed, which may grow or be unlimited
maxtrn train: {is: command, order: [config, overrides], needs: [config]}
maxtrn train config: {takes: [one]}
maxtrn train overrides: {takes: [none, one, many]}
maxtrn train --compile-only: {takes: [none]}
maxtrn prepare: {is: command, order: [config, overrides], needs: [config]}
maxtrn prepare config: {takes: [one]}
maxtrn prepare overrides: {takes: [none, one, many]}
maxtrn prepare --show: {takes: [one]}
maxtrn prepare --shard: {takes: [one]}
maxtrn prepare --output: {takes: [one]}
maxtrn eval: {is: command, order: [model, overrides], needs: [model]}
maxtrn eval model: {takes: [one]}
maxtrn eval --model-config: {takes: [one]}
maxtrn eval --precision: {takes: [one], only: [auto, bf16, fp32]}
maxtrn eval --base: {takes: [one]}
maxtrn eval --import: {takes: [one]}
maxtrn eval overrides: {takes: [none, one, many]}
maxtrn eval --data: {takes: [one]}
maxtrn eval --tasks: {takes: [one]}
maxtrn eval --objective: {takes: [one]}
maxtrn eval --seq-len: {takes: [one]}
maxtrn eval --reference: {takes: [one]}
maxtrn eval --json: {takes: [none]}
maxtrn eval --shots: {takes: [one]}
maxtrn eval --limit: {takes: [one]}
maxtrn eval --answers: {takes: [one]}
maxtrn eval --delimiter: {takes: [one]}
maxtrn eval --chat: {takes: [none]}
maxtrn eval --system: {takes: [one]}
maxtrn eval --allow-code: {takes: [none]}
maxtrn generate: {is: command, order: [model, overrides], needs: [model]}
maxtrn generate model: {takes: [one]}
maxtrn generate --model-config: {takes: [one]}
maxtrn generate --precision: {takes: [one], only: [auto, bf16, fp32]}
maxtrn generate --base: {takes: [one]}
maxtrn generate --import: {takes: [one]}
maxtrn generate overrides: {takes: [none, one, many]}
maxtrn generate --prompt: {takes: [one]}
maxtrn generate --prompts: {takes: [one]}
maxtrn generate --output: {takes: [one]}
maxtrn generate --chat: {takes: [none]}
maxtrn generate --system: {takes: [one]}
maxtrn generate --tools: {takes: [one]}
maxtrn generate --max-tokens: {takes: [one]}
maxtrn generate --temperature: {takes: [one]}
maxtrn generate --top-k: {takes: [one]}
maxtrn generate --top-p: {takes: [one]}
maxtrn generate --min-p: {takes: [one]}
maxtrn generate --repetition-penalty: {takes: [one]}
maxtrn generate --ignore: {takes: [one]}
maxtrn generate --stop: {takes: [one]}
maxtrn generate --seed: {takes: [one]}
maxtrn generate --batch-size: {takes: [one]}
maxtrn generate --json: {takes: [none]}
maxtrn chat: {is: command, order: [model, overrides], needs: [model]}
maxtrn chat model: {takes: [one]}
maxtrn chat --model-config: {takes: [one]}
maxtrn chat --precision: {takes: [one], only: [auto, bf16, fp32]}
maxtrn chat --base: {takes: [one]}
maxtrn chat --import: {takes: [one]}
maxtrn chat overrides: {takes: [none, one, many]}
maxtrn chat --system: {takes: [one]}
maxtrn chat --max-tokens: {takes: [one]}
maxtrn chat --temperature: {takes: [one]}
maxtrn chat --top-k: {takes: [one]}
maxtrn chat --top-p: {takes: [one]}
maxtrn chat --min-p: {takes: [one]}
maxtrn chat --repetition-penalty: {takes: [one]}
maxtrn chat --ignore: {takes: [one]}
maxtrn chat --stop: {takes: [one]}
maxtrn chat --seed: {takes: [one]}
maxtrn convert: {is: command, order: [model, destination], needs: [model, destination]}
maxtrn convert model: {takes: [one]}
maxtrn convert --model-config: {takes: [one]}
maxtrn convert --precision: {takes: [one], only: [bf16, fp32, q8_0]}
maxtrn convert --base: {takes: [one]}
maxtrn convert --import: {takes: [one]}
maxtrn convert destination: {takes: [one]}
maxtrn convert --merge: {takes: [none]}
maxtrn convert --shard-gb: {takes: [one]}
maxtrn convert --format: {takes: [one], only: [gguf, hf, megatron]}
maxtrn convert --tensor: {takes: [one]}
maxtrn convert --stage: {takes: [one]}
maxtrn convert --transformer-impl: {takes: [one], only: [local, transformer_engine]}
maxtrn plan: {is: command, order: [config, overrides], needs: [config, --hardware]}
maxtrn plan config: {takes: [one]}
maxtrn plan overrides: {takes: [none, one, many]}
maxtrn plan --hardware: {takes: [one]}
maxtrn plan --nodes: {takes: [one]}
maxtrn plan --search: {takes: [none]}
maxtrn plan --compile: {takes: [none]}
maxtrn plan --json: {takes: [none]}
maxtrn check: {is: command, order: [config, overrides]}
maxtrn check config: {takes: [none, one]}
maxtrn check overrides: {takes: [none, one, many]}
maxtrn check --hardware: {takes: [one]}
maxtrn check --nodes: {takes: [one]}
maxtrn check --compile: {takes: [none]}
maxtrn check --json: {takes: [none]}
maxtrn migrate: {is: command, order: [config, overrides], needs: [config]}
maxtrn migrate config: {takes: [one]}
maxtrn migrate overrides: {takes: [none, one, many]}
maxtrn migrate --output: {takes: [one]}
maxtrn migrate --json: {takes: [none]}
maxtrn config: {is: command, order: [action, config, overrides], takes: [list], needs: [action]}
maxtrn config action: {takes: [one], only: [copy, list, show]}
maxtrn config config: {takes: [none, one]}
maxtrn config overrides: {takes: [none, one, many]}
maxtrn config --output: {takes: [one]}
maxtrn config --json: {takes: [none]}
maxtrn sweep: {is: command, order: [config, overrides], needs: [config]}
maxtrn sweep config: {takes: [one]}
maxtrn sweep overrides: {takes: [none, one, many]}
maxtrn sweep --seeds: {takes: [one]}
maxtrn sweep --trials: {takes: [one]}
maxtrn sweep --score: {takes: [one]}
maxtrn sweep --maximize: {takes: [none]}
maxtrn sweep --minimize: {takes: [none]}
maxtrn sweep --timeout: {takes: [one]}
maxtrn sweep --retry: {takes: [none]}
maxtrn sweep --json: {takes: [none]}
maxtrn launch: {is: command, order: [launcher], needs: [launcher]}
maxtrn launch local: {is: command}
maxtrn launch local --restart-processes: {takes: [one]}
maxtrn launch local --processes: {takes: [one]}
maxtrn launch local --log_dir: {takes: [one]}
maxtrn launch local --log-dir: {takes: [one]}
maxtrn launch local --log_file: {takes: [one]}
maxtrn launch local --log-file: {takes: [one]}
maxtrn launch local --image: {takes: [one]}
maxtrn launch local --runtime: {takes: [one], only: [docker, enroot, podman]}
maxtrn launch local --mount: {takes: [one]}
maxtrn launch local --container-option: {takes: [one]}
maxtrn launch local --dry-run: {takes: [none]}
maxtrn launch local --restarts: {takes: [one]}
maxtrn launch local --deadline: {takes: [one]}
maxtrn launch local --grace: {takes: [one]}
maxtrn launch local --env: {takes: [one]}
maxtrn launch local --secret: {takes: [one]}
maxtrn launch local --python: {takes: [one]}
maxtrn launch local --workdir: {takes: [one]}
maxtrn launch local --port: {takes: [one]}
maxtrn launch local --hardware: {takes: [one]}
maxtrn launch local --no-check: {takes: [none]}
maxtrn launch ssh: {is: command}
maxtrn launch ssh --hosts: {takes: [one]}
maxtrn launch ssh --cluster_file: {takes: [one]}
maxtrn launch ssh --cluster-file: {takes: [one]}
maxtrn launch ssh --hostfile: {takes: [one]}
maxtrn launch ssh --nodes: {takes: [one]}
maxtrn launch ssh --min-nodes: {takes: [one]}
maxtrn launch ssh --patience: {takes: [one]}
maxtrn launch ssh --coordinator: {takes: [one]}
maxtrn launch ssh --user: {takes: [one]}
maxtrn launch ssh --key: {takes: [one]}
maxtrn launch ssh --ssh-option: {takes: [one]}
maxtrn launch ssh --processes: {takes: [one]}
maxtrn launch ssh --log_dir: {takes: [one]}
maxtrn launch ssh --log-dir: {takes: [one]}
maxtrn launch ssh --log_file: {takes: [one]}
maxtrn launch ssh --log-file: {takes: [one]}
maxtrn launch ssh --image: {takes: [one]}
maxtrn launch ssh --runtime: {takes: [one], only: [docker, enroot, podman]}
maxtrn launch ssh --mount: {takes: [one]}
maxtrn launch ssh --container-option: {takes: [one]}
maxtrn launch ssh --dry-run: {takes: [none]}
maxtrn launch ssh --restarts: {takes: [one]}
maxtrn launch ssh --deadline: {takes: [one]}
maxtrn launch ssh --grace: {takes: [one]}
maxtrn launch ssh --env: {takes: [one]}
maxtrn launch ssh --secret: {takes: [one]}
maxtrn launch ssh --python: {takes: [one]}
maxtrn launch ssh --workdir: {takes: [one]}
maxtrn launch ssh --port: {takes: [one]}
maxtrn launch ssh --hardware: {takes: [one]}
maxtrn launch ssh --no-check: {takes: [none]}
maxtrn launch slurm: {is: command}
maxtrn launch slurm --nodes: {takes: [one]}
maxtrn launch slurm --min-nodes: {takes: [one]}
maxtrn launch slurm --patience: {takes: [one]}
maxtrn launch slurm --name: {takes: [one]}
maxtrn launch slurm --job-name: {takes: [one]}
maxtrn launch slurm --partition: {takes: [one]}
maxtrn launch slurm --account: {takes: [one]}
maxtrn launch slurm --qos: {takes: [one]}
maxtrn launch slurm --constraint: {takes: [one]}
maxtrn launch slurm --gres: {takes: [one]}
maxtrn launch slurm --gpus-per-node: {takes: [one]}
maxtrn launch slurm --mem: {takes: [one]}
maxtrn launch slurm --time: {takes: [one]}
maxtrn launch slurm --cpus: {takes: [one]}
maxtrn launch slurm --cpus-per-task: {takes: [one]}
maxtrn launch slurm --sbatch: {takes: [one]}
maxtrn launch slurm --processes: {takes: [one]}
maxtrn launch slurm --log_dir: {takes: [one]}
maxtrn launch slurm --log-dir: {takes: [one]}
maxtrn launch slurm --log_file: {takes: [one]}
maxtrn launch slurm --log-file: {takes: [one]}
maxtrn launch slurm --image: {takes: [one]}
maxtrn launch slurm --runtime: {takes: [one], only: [docker, enroot, podman]}
maxtrn launch slurm --mount: {takes: [one]}
maxtrn launch slurm --container-option: {takes: [one]}
maxtrn launch slurm --dry-run: {takes: [none]}
maxtrn launch slurm --restarts: {takes: [one]}
maxtrn launch slurm --deadline: {takes: [one]}
maxtrn launch slurm --grace: {takes: [one]}
maxtrn launch slurm --env: {takes: [one]}
maxtrn launch slurm --secret: {takes: [one]}
maxtrn launch slurm --python: {takes: [one]}
maxtrn launch slurm --workdir: {takes: [one]}
maxtrn launch slurm --port: {takes: [one]}
maxtrn launch slurm --hardware: {takes: [one]}
maxtrn launch slurm --no-check: {takes: [none]}
maxtrn launch k8s: {is: command, needs: [--image]}
maxtrn launch k8s --image: {takes: [one]}
maxtrn launch k8s --nodes: {takes: [one]}
maxtrn launch k8s --name: {takes: [one]}
maxtrn launch k8s --neuron: {takes: [one]}
maxtrn launch k8s --efa: {takes: [one]}
maxtrn launch k8s --gpus: {takes: [one]}
maxtrn launch k8s --resource: {takes: [one]}
maxtrn launch k8s --volume: {takes: [one]}
maxtrn launch k8s --node-selector: {takes: [one]}
maxtrn launch k8s --secret-name: {takes: [one]}
maxtrn launch k8s --namespace: {takes: [one]}
maxtrn launch k8s --context: {takes: [one]}
maxtrn launch k8s --service-account: {takes: [one]}
maxtrn launch k8s --dry-run: {takes: [none]}
maxtrn launch k8s --restarts: {takes: [one]}
maxtrn launch k8s --deadline: {takes: [one]}
maxtrn launch k8s --grace: {takes: [one]}
maxtrn launch k8s --env: {takes: [one]}
maxtrn launch k8s --secret: {takes: [one]}
maxtrn launch k8s --python: {takes: [one]}
maxtrn launch k8s --workdir: {takes: [one]}
maxtrn launch k8s --port: {takes: [one]}
maxtrn launch k8s --hardware: {takes: [one]}
maxtrn launch k8s --no-check: {takes: [none]}
maxtrn validate: {is: command, order: [words], takes: [list, log, run]}
maxtrn validate words: {takes: [none, one, many]}
maxtrn validate --html: {takes: [one]}
maxtrn validate --thresholds: {takes: [one]}
maxtrn validate --cell: {takes: [one]}
maxtrn validate --calibrate: {takes: [none]}
maxtrn validate --margin: {takes: [one]}
maxtrn validate --self-contained-html: {takes: [none]}
maxtrn validate -s: {takes: [none]}
maxtrn validate -v: {takes: [none]}
maxtrn validate --capture: {takes: [one]}
maxtrn validate --log-level: {takes: [one]}
maxtrn validate --cluster_file: {takes: [one]}
maxtrn validate --cluster-file: {takes: [one]}
maxtrn validate --config_file: {takes: [one]}
maxtrn validate --config-file: {takes: [one]}
maxtrn validate --engine: {takes: [one]}
maxtrn validate --shrink: {takes: [none]}
maxtrn validate --image: {takes: [one]}
maxtrn validate --no-container: {takes: [none]}
maxtrn validate --python: {takes: [one]}
maxtrn validate --workspace: {takes: [one]}
maxtrn validate --log-file: {takes: [one]}
maxtrn validate --log_file: {takes: [one]}
maxtrn validate --dry-run: {takes: [none]}
maxtrn validate --steps: {takes: [one]}
maxtrn validate --devices: {takes: [one]}
maxtrn validate --nodes: {takes: [one]}
maxtrn report: {is: command, order: [runs], needs: [runs]}
maxtrn report runs: {takes: [one, many]}
maxtrn report --html: {takes: [one]}
run.dir: {default: str, takes: [PathName]}
run.seed: {default: int, takes: [int]}
run.imports: {default: tuple, takes: [tuple]}
run.defer_init: {default: bool, takes: [bool]}
run.compile_cache: {default: bool, takes: [bool]}
run.peak_tflops: {default: NoneType, takes: [float, None]}
model.name: {default: str, takes: [str]}
model.init_from: {default: NoneType, takes: [PathName, None]}
model.layers: {default: NoneType, takes: [int, None]}
model.width: {default: NoneType, takes: [int, None]}
model.heads: {default: NoneType, takes: [int, None]}
model.kv_heads: {default: NoneType, takes: [int, None]}
model.head_dim: {default: NoneType, takes: [int, None]}
model.mlp_width: {default: NoneType, takes: [int, None]}
model.vocab_size: {default: NoneType, takes: [int, None]}
model.tie_embeddings: {default: NoneType, takes: [bool, None]}
model.rope_theta: {default: NoneType, takes: [float, None]}
model.rope_scaling: {default: dict, takes: [dict]}
model.window_rope_theta: {default: NoneType, takes: [float, None]}
model.rotary_fraction: {default: NoneType, takes: [float, None]}
model.max_positions: {default: NoneType, takes: [int, None]}
model.sliding_window: {default: NoneType, takes: [int, None]}
model.window_pattern: {default: NoneType, takes: [str, None]}
model.token_types: {default: NoneType, takes: [int, None]}
model.norm: {default: NoneType, takes: [str, None], only: [layer, rms, zero_centered_rms]}
model.norm_eps: {default: NoneType, takes: [float, None]}
model.activation: {default: NoneType, takes: [str, None], only: [geglu, gelu, gelu_tanh, relu, relu2, swiglu]}
model.qk_norm: {default: bool, takes: [bool]}
model.embedding_norm: {default: bool, takes: [bool]}
model.residual_scalars: {default: bool, takes: [bool]}
model.value_embeddings: {default: int, takes: [int]}
model.ngrams: {default: int, takes: [int]}
model.ngram_rows: {default: NoneType, takes: [int, None]}
model.logit_cap: {default: NoneType, takes: [float, None]}
model.attention_bias: {default: NoneType, takes: [bool, None]}
model.mlp_bias: {default: NoneType, takes: [bool, None]}
model.parallel_residual: {default: NoneType, takes: [bool, None]}
model.dropout: {default: NoneType, takes: [float, None]}
model.attention_dropout: {default: NoneType, takes: [float, None]}
model.mlp_dropout: {default: float, takes: [float]}
model.embedding_dropout: {default: NoneType, takes: [float, None]}
model.classifier_dropout: {default: NoneType, takes: [float, None]}
model.add_tokens: {default: tuple, takes: [tuple]}
model.labels: {default: NoneType, takes: [tuple, None]}
model.init_std: {default: float, takes: [float]}
model.zero_init: {default: bool, takes: [bool]}
model.experts: {default: NoneType, takes: [int, None]}
model.experts_per_token: {default: NoneType, takes: [int, None]}
model.capacity_factor: {default: NoneType, takes: [float, None]}
model.expert_width: {default: NoneType, takes: [int, None]}
model.shared_expert_width: {default: NoneType, takes: [int, None]}
model.dense_layers: {default: NoneType, takes: [int, None]}
model.router_scoring: {default: NoneType, takes: [str, None], only: [sigmoid, softmax]}
model.normalize_gates: {default: NoneType, takes: [bool, None]}
model.gate_scale: {default: NoneType, takes: [float, None]}
model.expert_groups: {default: NoneType, takes: [int, None]}
model.groups_per_token: {default: NoneType, takes: [int, None]}
model.selection_bias: {default: NoneType, takes: [bool, None]}
model.selection_bias_rate: {default: NoneType, takes: [float, None]}
model.balance_weight: {default: NoneType, takes: [float, None]}
model.router_z_weight: {default: NoneType, takes: [float, None]}
model.options: {default: dict, takes: [dict]}
data.train: {default: str, takes: [paths, None]}
data.valid: {default: NoneType, takes: [paths, None]}
data.holdout: {default: float, takes: [float]}
data.split: {default: NoneType, takes: [str, None]}
data.holdout_max_tokens: {default: int, takes: [int]}
data.format: {default: str, takes: [str], only: [arrow, auto, csv, json, megatron, parquet, text, tokens, tsv]}
data.encoding: {default: str, takes: [str]}
data.text_field: {default: NoneType, takes: [str, None]}
data.pair_field: {default: NoneType, takes: [str, None]}
data.label_field: {default: NoneType, takes: [str, None]}
data.fields: {default: dict, takes: [dict]}
data.chat_template: {default: str, takes: [PathName]}
data.template_options: {default: dict, takes: [dict]}
data.template_date: {default: NoneType, takes: [str, None]}
data.special_tokens: {default: NoneType, takes: [bool, None]}
data.overlong: {default: str, takes: [str], only: [drop, refuse, truncate]}
data.prompt_template: {default: NoneType, takes: [str, None]}
data.max_examples: {default: NoneType, takes: [int, None]}
data.skip_bad_rows: {default: bool, takes: [bool]}
data.pack: {default: bool, takes: [bool]}
data.step_examples: {default: NoneType, takes: [int]}
data.epoch_multiple: {default: NoneType, takes: [int]}
data.mask_rate: {default: float, takes: [float]}
data.tokenizer: {default: str, takes: [PathName]}
data.tokenizer_pattern: {default: NoneType, takes: [str, None]}
data.cache_dir: {default: NoneType, takes: [PathName, None]}
data.seq_len: {default: int, takes: [int]}
data.batch_size: {default: int, takes: [int]}
data.micro_batch_size: {default: NoneType, takes: [int, None]}
data.ramp_stages: {default: int, takes: [int]}
data.ramp_fraction: {default: float, takes: [float]}
data.sampling: {default: str, takes: [str], only: [aligned, fixed, random]}
data.final_mix: {default: dict, takes: [dict]}
data.mix_rows: {default: NoneType, takes: [int, None]}
data.attend_across_documents: {default: bool, takes: [bool]}
data.learn_document_starts: {default: bool, takes: [bool]}
data.workers: {default: int, takes: [int]}
data.prefetch: {default: int, takes: [int]}
data.options: {default: dict, takes: [dict]}
data.version: {default: NoneType, takes: [int, None]}
train.objective: {default: str, takes: [str], only: [classify, distill, dpo, grpo, kto, lm, mlm, orpo, reward, sft]}
train.steps: {default: int, takes: [int, None]}
train.epochs: {default: NoneType, takes: [float, None]}
train.budget_seconds: {default: NoneType, takes: [float, None]}
train.free_steps: {default: int, takes: [int]}
train.free_seconds: {default: float, takes: [float]}
train.pick: {default: tuple, takes: [tuple]}
train.continue_job: {default: bool, takes: [bool]}
train.freeze: {default: tuple, takes: [tuple]}
train.reference: {default: str, takes: [str], only: [base, live, precomputed]}
train.teacher: {default: NoneType, takes: [PathName, None]}
train.distill_on: {default: NoneType, takes: [str, None], only: [replies, samples, text]}
train.precision: {default: str, takes: [str], only: [auto, bf16, bf16_sr, fp32, fp8]}
train.remat: {default: str, takes: [str], only: [full, light, none, selective]}
train.remat_layers: {default: NoneType, takes: [int, None]}
train.scan_layers: {default: NoneType, takes: [bool, None]}
train.log_every: {default: int, takes: [int]}
train.log_format: {default: str, takes: [str], only: [maxtext, maxtrn, megatron, torchtitan]}
train.eval_every: {default: NoneType, takes: [int]}
train.eval_tasks: {default: tuple, takes: [tuple]}
train.eval_task_limit: {default: int, takes: [int]}
train.eval_task_shots: {default: NoneType, takes: [int, None]}
train.eval_task_chat: {default: bool, takes: [bool]}
train.early_stopping: {default: int, takes: [int]}
train.max_nonfinite_steps: {default: int, takes: [int]}
train.profile_start: {default: int, takes: [int]}
train.profile_steps: {default: int, takes: [int]}
train.tensorboard: {default: bool, takes: [bool]}
train.trackers: {default: tuple, takes: [tuple]}
train.sample_prompt: {default: str, takes: [str]}
train.sample_tokens: {default: int, takes: [int]}
train.options: {default: dict, takes: [dict]}
optimizer.name: {default: str, takes: [str], only: [adamw, muon, sgd]}
optimizer.lr: {default: NoneType, takes: [float]}
optimizer.embedding_lr_scale: {default: float, takes: [float]}
optimizer.head_lr_scale: {default: float, takes: [float]}
optimizer.vector_lr_scale: {default: float, takes: [float]}
optimizer.ngram_lr: {default: NoneType, takes: [float, None]}
optimizer.weight_decay: {default: float, takes: [float]}
optimizer.beta1: {default: float, takes: [float]}
optimizer.beta2: {default: float, takes: [float]}
optimizer.eps: {default: float, takes: [float]}
optimizer.momentum: {default: float, takes: [float]}
optimizer.average: {default: float, takes: [float]}
optimizer.clip_norm: {default: float, takes: [float]}
optimizer.schedule: {default: str, takes: [str], only: [constant, cosine, inverse_sqrt, linear, polynomial, wsd]}
optimizer.warmup_steps: {default: NoneType, takes: [int]}
optimizer.decay_steps: {default: NoneType, takes: [int, None]}
optimizer.schedule_style: {default: str, takes: [str], only: [maxtrn, megatron, nemo]}
optimizer.decay_fraction: {default: float, takes: [float]}
optimizer.min_lr_ratio: {default: float, takes: [float]}
optimizer.options: {default: dict, takes: [dict]}
optimizer.schedule_options: {default: dict, takes: [dict]}
mesh.data: {default: NoneType, takes: [int, None]}
mesh.fsdp: {default: int, takes: [int]}
mesh.tensor: {default: int, takes: [int]}
mesh.context: {default: int, takes: [int]}
mesh.stage: {default: int, takes: [int]}
mesh.expert: {default: int, takes: [int]}
mesh.sequence_parallel: {default: bool, takes: [bool]}
mesh.zero1: {default: bool, takes: [bool]}
mesh.context_method: {default: str, takes: [str], only: [all_gather, ring]}
mesh.microbatches: {default: NoneType, takes: [int, None]}
mesh.stage_repeats: {default: int, takes: [int]}
mesh.cpu_devices: {default: NoneType, takes: [int, None]}
mesh.neuron_cores: {default: NoneType, takes: [int, None]}
mesh.memory_gib: {default: NoneType, takes: [float, None]}
mesh.on_gpus: {default: dict, takes: [dict]}
checkpoint.every: {default: int, takes: [int]}
checkpoint.keep: {default: int, takes: [int]}
checkpoint.keep_best: {default: bool, takes: [bool]}
kernels.attention: {default: str, takes: [str]}
kernels.norm: {default: str, takes: [str]}
kernels.loss: {default: str, takes: [str]}
kernels.mlp: {default: str, takes: [str]}
kernels.interpret: {default: bool, takes: [bool]}
kernels.one_hot_embedding: {default: bool, takes: [bool]}
kernels.loss_chunk_mib: {default: NoneType, takes: [float, None]}
lora.rank: {default: int, takes: [int]}
lora.alpha: {default: NoneType, takes: [float, None]}
lora.targets: {default: tuple, takes: [tuple]}
lora.dropout: {default: float, takes: [float]}
lora.rslora: {default: bool, takes: [bool]}
lora.base_precision: {default: str, takes: [str], only: [auto, bf16, fp32, nf4]}
lora.base: {default: NoneType, takes: [PathName, None]}
lora.new_rows: {default: int, takes: [int]}
lora.first_new_row: {default: int, takes: [int]}
rl.rewards: {default: tuple, takes: [tuple]}
rl.reward_weights: {default: tuple, takes: [tuple]}
rl.samples: {default: int, takes: [int]}
rl.max_tokens: {default: int, takes: [int]}
rl.temperature: {default: float, takes: [float]}
rl.loss: {default: str, takes: [str], only: [cispo, dapo, dr_grpo, grpo, gspo]}
rl.beta: {default: float, takes: [float]}
rl.iterations: {default: int, takes: [int]}
rl.epsilon: {default: float, takes: [float]}
rl.epsilon_high: {default: NoneType, takes: [float, None]}
rl.scale_rewards: {default: NoneType, takes: [str, None], only: [batch, group, none]}
rl.mask_truncated: {default: bool, takes: [bool]}
rl.sample_batch_size: {default: NoneType, takes: [int, None]}
rl.eval_samples: {default: NoneType, takes: [int, None]}
rl.keep_completions: {default: int, takes: [int]}
recipes: {takes: [base, bert_base, budget, classify, continued, distill, dpo, frontier, gpt2_zero1, gpt_oss_20b, grpo, llama3_3_70b, llama3_3_70b_fp8, llama3_70b, llama3_8b, llama3_8b_dpo, llama3_8b_grpo, llama3_8b_lora, llama3_8b_orpo, llama3_8b_sft, long_context, mixtral_8x7b, qwen3_30b_a3b, qwen3_5_9b, sft]}
presets: {takes: [bert_base, bert_large, deepseek_v3_671b, gemma3_12b, gemma3_1b, gemma3_270m, gemma3_27b, gemma3_4b, gemma4_12b, gemma4_26b_a4b, gemma4_31b, gemma4_e2b, gemma4_e4b, glm4_5_air, glm4_7_flash, gpt2_124m, gpt2_sized, gpt_oss_120b, gpt_oss_20b, granite3_1_1b_a400m, granite3_3_2b, granite3_3_8b, granite4_1b, granite4_350m, granite4_micro, llama2_13b, llama2_70b, llama2_7b, llama3_1_405b, llama3_1_70b, llama3_1_8b, llama3_2_1b, llama3_2_3b, llama3_3_70b, llama3_70b, llama3_8b, mistral_7b, mixtral_8x7b, olmo2_1b, olmo2_7b, olmo3_32b, olmo3_7b, phi3_medium, phi3_mini, phi4, qwen2_7b, qwen3_235b_a22b, qwen3_30b_a3b, qwen3_5_0_8b, qwen3_5_122b_a10b, qwen3_5_27b, qwen3_5_2b, qwen3_5_35b_a3b, qwen3_5_397b_a17b, qwen3_5_4b, qwen3_5_9b, qwen3_8b, qwen3_next_80b_a3b, small, smollm3_3b, tiny]}
maxtrn.load_config: {is: function, order: [path, overrides], takes: [path, overrides], needs: [path]}
maxtrn.default_config: {is: function}
maxtrn.Trainer: {is: class}
maxtrn.Trainer.__init__: {is: function, order: [config, callbacks], takes: [config, callbacks, data, valid], needs: [config]}
maxtrn.Trainer.fit: {is: function}
maxtrn.Trainer.steps: {is: function}
maxtrn.Trainer.parameters: {is: function}
maxtrn.Trainer.gradients: {is: function, order: [batch], takes: [batch]}
maxtrn.Trainer.activations: {is: function, order: [batch], takes: [batch]}
maxtrn.Trainer.next_batch: {is: function}
maxtrn.Trainer.evaluate: {is: function, takes: [max_batches]}
maxtrn.Trainer.generate: {is: function, takes: ['*', '**']}
maxtrn.Trainer.history: {is: function}
maxtrn.Trainer.save: {is: function}
maxtrn.Trainer.stop: {is: function}
maxtrn.Trainer.step: {is: value}
maxtrn.Trainer.state: {is: value}
maxtrn.Trainer.config: {is: value}
maxtrn.Trainer.layout: {is: value}
maxtrn.Trainer.tokenizer: {is: value}
maxtrn.Trainer.store: {is: value}
maxtrn.Trainer.fit(): {is: class}
maxtrn.Trainer.fit().steps: {is: value}
maxtrn.Trainer.fit().loss: {is: value}
maxtrn.Trainer.fit().val_loss: {is: value}
maxtrn.Trainer.fit().val_bpb: {is: value}
maxtrn.Trainer.fit().tokens_per_second: {is: value}
maxtrn.Trainer.fit().train_seconds: {is: value}
maxtrn.Trainer.fit().run_dir: {is: value}
maxtrn.Trainer.fit().interrupted: {is: value}
maxtrn.Trainer.fit().val_reward: {is: value}
maxtrn.load: {is: function, order: [model], takes: [model, precision, base, model_config, kernels, '**'], needs: [model]}
maxtrn.load(): {is: class}
maxtrn.load().logits: {is: function, order: [token_ids, token_types], takes: [token_ids, token_types], needs: [token_ids]}
maxtrn.load().generate: {is: function, order: [prompt, max_tokens, temperature, seed], takes: [prompt, max_tokens, temperature, seed, top_k, top_p, min_p, repetition_penalty, stop, ignore, batch_size, details]}
maxtrn.load().evaluate: {is: function, order: [data], takes: [data, objective, reference, objective_options, '**'], needs: [data]}
maxtrn.load().evaluate_tasks: {is: function, order: [tasks], takes: [tasks, shots, limit, delimiter, chat, system, allow_code, on_answer], needs: [tasks]}
maxtrn.load().config: {is: value}
maxtrn.load().shape: {is: value}
maxtrn.convert: {is: function, order: [source, destination], takes: [source, destination, precision, shard_gb, merge, base, model_config, format, tensor, stage, transformer_impl], needs: [source, destination]}
maxtrn.Report: {is: class}
maxtrn.Report.__init__: {is: function, takes: ['*', height]}
maxtrn.Report.save: {is: function, order: [html], takes: [html], needs: [html]}
maxtrn.Report.results: {is: value}
maxtrn.InputError: {is: class}
maxtrn.TrainingError: {is: class}
maxtrn.Callback: {is: class}
maxtrn.Callback.on_fit_start: {is: function, order: [trainer], takes: [trainer], needs: [trainer]}
maxtrn.Callback.on_step_start: {is: function, order: [trainer, batch], takes: [trainer, batch], needs: [trainer, batch]}
maxtrn.Callback.on_gradients: {is: function, order: [grads], takes: [grads], needs: [grads]}
maxtrn.Callback.on_step_end: {is: function, order: [trainer, metrics], takes: [trainer, metrics], needs: [trainer, metrics]}
maxtrn.Callback.on_epoch_end: {is: function, order: [trainer, epoch], takes: [trainer, epoch], needs: [trainer, epoch]}
maxtrn.Callback.on_eval_start: {is: function, order: [trainer], takes: [trainer], needs: [trainer]}
maxtrn.Callback.on_eval_end: {is: function, order: [trainer, metrics], takes: [trainer, metrics], needs: [trainer, metrics]}
maxtrn.Callback.on_log: {is: function, order: [trainer, row], takes: [trainer, row], needs: [trainer, row]}
maxtrn.Callback.on_save: {is: function, order: [trainer, step], takes: [trainer, step], needs: [trainer, step]}
maxtrn.Callback.on_exception: {is: function, order: [trainer, error], takes: [trainer, error], needs: [trainer, error]}
maxtrn.Callback.on_fit_end: {is: function, order: [trainer], takes: [trainer], needs: [trainer]}
maxtrn.Callback.state_dict: {is: function}
maxtrn.Callback.load_state_dict: {is: function, order: [state], takes: [state], needs: [state]}
maxtrn.EarlyStopping: {is: class}
maxtrn.EarlyStopping.__init__: {is: function, order: [patience, min_delta, monitor, mode], takes: [patience, min_delta, monitor, mode]}
maxtrn.MLflow: {is: class}
maxtrn.MLflow.__init__: {is: function, order: [experiment, tracking_uri], takes: [experiment, tracking_uri]}
maxtrn.WandB: {is: class}
maxtrn.WandB.__init__: {is: function, takes: ['**']}
maxtrn.register_model: {is: function, order: [name], takes: [name], needs: [name]}
maxtrn.register_source: {is: function, order: [name], takes: [name], needs: [name]}
maxtrn.register_objective: {is: function, order: [name], takes: [name, data, reference], needs: [name]}
maxtrn.register_optimizer: {is: function, order: [name], takes: [name], needs: [name]}
maxtrn.register_reward: {is: function, order: [name], takes: [name], needs: [name]}
maxtrn.register_schedule: {is: function, order: [name], takes: [name], needs: [name]}
maxtrn.register_kernel: {is: function, order: [operation, name, refusal], takes: [operation, name, refusal], needs: [operation, name]}
maxtrn.LanguageModel: {is: class}
maxtrn.LanguageModel.__call__: {is: function, order: [tokens, positions, segments], takes: [tokens, positions, segments], needs: [tokens, positions, segments]}
maxtrn.LanguageModel.losses: {is: function, order: [tokens, positions, segments, targets], takes: [tokens, positions, segments, targets], needs: [tokens, positions, segments, targets]}
maxtrn.LanguageModel.classify: {is: function, order: [tokens, positions, segments, types], takes: [tokens, positions, segments, types], needs: [tokens, positions, segments, types]}
maxtrn.Loss: {is: class}
maxtrn.Loss.__init__: {is: function, order: [total, weight, metrics], takes: [total, weight, metrics], needs: [total, weight]}
maxtrn.Loss.total: {is: value}
maxtrn.Loss.weight: {is: value}
maxtrn.Loss.metrics: {is: value}
maxtrn.Layout: {is: class}
maxtrn.Layout.create: {is: function, takes: [batch_size, '**']}
maxtrn.Layout.shard_batch: {is: function, order: [batch, rows], takes: [batch, rows], needs: [batch]}
maxtrn.ModelDef: {is: class}
maxtrn.ModelDef.__init__: {is: function, order: [build], takes: [build], needs: [build]}
maxtrn.TrainState: {is: class}
maxtrn.TrainState.step: {is: value}
maxtrn.TrainState.params: {is: value}
maxtrn.TrainState.frozen: {is: value}
maxtrn.TrainState.opt_state: {is: value}
maxtrn.init_state: {is: function, order: [model, optimizer, layout, seed, dtype, given], takes: [model, optimizer, layout, seed, dtype, given], needs: [model, optimizer, layout]}
maxtrn.make_train_step: {is: function, order: [model, objective, optimizer, layout], takes: [model, objective, optimizer, layout, compute, accumulation, clip_norm, on_gradients], needs: [model, objective, optimizer, layout]}
maxtrn.Compute: {is: class}
maxtrn.Compute.__init__: {is: function, order: [precision, remat, scan_layers, kernels, remat_layers, packed], takes: [precision, remat, scan_layers, kernels, remat_layers, packed]}
maxtrn.CheckpointStore: {is: class}
maxtrn.CheckpointStore.__init__: {is: function, order: [directory], takes: [directory, keep, keep_best, check, before_commit], needs: [directory]}
maxtrn.CheckpointStore.save: {is: function, order: [state], takes: [state, val_loss, score, tokenizer, metadata, proven], needs: [state]}
maxtrn.CheckpointStore.restore: {is: function, order: [like, step], takes: [like, step], needs: [like]}
maxtrn.CheckpointStore.steps: {is: function}
maxtrn.CheckpointStore.wait: {is: function}
maxtrn.lm_eval.MaxtrnLM: {is: class}
maxtrn.lm_eval.MaxtrnLM.__init__: {is: function, order: [pretrained, batch_size, max_batch_size, device], takes: [pretrained, batch_size, max_batch_size, device, '**'], needs: [pretrained]}
maxtrn.objectives.pairs.reply_scores: {is: function, order: [model, batch], takes: [model, batch], needs: [model, batch]}
maxtrn.objectives.pairs.reply_lengths: {is: function, order: [batch], takes: [batch], needs: [batch]}
maxtrn.objectives.pairs.reference_scores: {is: function, order: [model, batch], takes: [model, batch], needs: [model, batch]}
maxtrn.objectives.completions.completion_log_probabilities: {is: function, order: [model, batch, rl], takes: [model, batch, rl], needs: [model, batch, rl]}
maxtrn.layers.Linear: {is: class}
maxtrn.layers.Linear.__init__: {is: function, order: [inputs, outputs, axes], takes: [inputs, outputs, axes, rngs, std, bias], needs: [inputs, outputs, axes, rngs]}
maxtrn.layers.Linear.__call__: {is: function, order: [x], takes: [x], needs: [x]}
maxtrn.layers.Embedding: {is: class}
maxtrn.layers.Embedding.__init__: {is: function, order: [vocab_size, width], takes: [vocab_size, width, rngs, std, cap], needs: [vocab_size, width, rngs]}
maxtrn.layers.Embedding.__call__: {is: function, order: [tokens], takes: [tokens], needs: [tokens]}
maxtrn.layers.Embedding.logits: {is: function, order: [hidden, bias], takes: [hidden, bias], needs: [hidden]}
maxtrn.layers.RMSNorm: {is: class}
maxtrn.layers.RMSNorm.__init__: {is: function, order: [width, eps, axis], takes: [width, eps, axis], needs: [width]}
maxtrn.layers.RMSNorm.__call__: {is: function, order: [x], takes: [x], needs: [x]}
maxtrn.layers.LayerNorm: {is: class}
maxtrn.layers.LayerNorm.__init__: {is: function, order: [width, eps, axis], takes: [width, eps, axis], needs: [width]}
maxtrn.layers.LayerNorm.__call__: {is: function, order: [x], takes: [x], needs: [x]}
maxtrn.layers.Dropout: {is: class}
maxtrn.layers.Dropout.__init__: {is: function, order: [rate], takes: [rate, rngs], needs: [rate, rngs]}
maxtrn.layers.Dropout.__call__: {is: function, order: [x], takes: [x], needs: [x]}
maxtrn.layers.Attention: {is: class}
maxtrn.layers.Attention.__init__: {is: function, order: [width, heads, kv_heads, head_dim], takes: [width, heads, kv_heads, head_dim, rngs, std, out_std, causal, window, bias, out_bias, head_norm_eps, zero_centered_norms, scale, output_gate, dropout, adds_values, sinks, norms_all_heads, value_norm_eps, keys_as_values, shares, reuses], needs: [width, heads, kv_heads, head_dim, rngs, std, out_std]}
maxtrn.layers.Attention.__call__: {is: function, order: [x, rotation, segments, cache], takes: [x, rotation, segments, cache, start, values, carried], needs: [x, rotation, segments]}
maxtrn.layers.MLP: {is: class}
maxtrn.layers.MLP.__init__: {is: function, order: [width, hidden, activation], takes: [width, hidden, activation, rngs, std, out_std, bias, dropout], needs: [width, hidden, activation, rngs, std, out_std, bias]}
maxtrn.layers.MLP.__call__: {is: function, order: [x, is_token], takes: [x, is_token], needs: [x]}
maxtrn.layers.SwiGLU: {is: class}
maxtrn.layers.SwiGLU.__init__: {is: function, order: [width, hidden], takes: [width, hidden, rngs, std, out_std], needs: [width, hidden, rngs, std, out_std]}
maxtrn.layers.SwiGLU.__call__: {is: function, order: [x, is_token], takes: [x, is_token], needs: [x]}
maxtrn.layers.MixtureOfExperts: {is: class}
maxtrn.layers.MixtureOfExperts.__init__: {is: function, order: [width, hidden, experts, k, capacity_factor], takes: [width, hidden, experts, k, capacity_factor, rngs, std, out_std, scales_lone_gate, router_config, activation, bias, expert_scales, shared_hidden, shared_gate], needs: [width, hidden, experts, k, rngs, std, out_std]}
maxtrn.layers.MixtureOfExperts.__call__: {is: function, order: [x, is_token, router_input], takes: [x, is_token, router_input], needs: [x, is_token]}
maxtrn.layers.Stack: {is: class}
maxtrn.layers.Stack.__init__: {is: function, order: [make_block, count], takes: [make_block, count, rngs], needs: [make_block, count, rngs]}
maxtrn.layers.Stack.__call__: {is: function, order: [x], takes: [x, '*'], needs: [x]}
maxtrn.layers.parameter: {is: function, order: [value, axes], takes: [value, axes, stays_fp32], needs: [value, axes]}
maxtrn.layers.constrain: {is: function, order: [x], takes: [x, '*'], needs: [x]}
maxtrn.layers.probe: {is: function, order: [name, x], takes: [name, x], needs: [name, x]}
maxtrn.layers.report: {is: function, order: [name, per_row, weight], takes: [name, per_row, weight], needs: [name, per_row]}
maxtrn.layers.running_state: {is: function, order: [value, axes, update], takes: [value, axes, update], needs: [value, axes, update]}
maxtrn.layers.record_statistic: {is: function, order: [variable, per_row], takes: [variable, per_row], needs: [variable, per_row]}
maxtrn.layers.LayerConfig: {is: class}
maxtrn.layers.LayerConfig.__init__: {is: function, order: [mixer, mlp], takes: [mixer, mlp], needs: [mixer, mlp]}
maxtrn.layers.LayerConfig.mixer: {is: value}
maxtrn.layers.LayerConfig.mlp: {is: value}
maxtrn.layers.LayerConfig.with_mixer: {is: function, takes: ['**']}
maxtrn.layers.MixerConfig: {is: class}
maxtrn.layers.MixerConfig.build: {is: function, order: [rngs], takes: [rngs], needs: [rngs]}
maxtrn.layers.MixerConfig.init_cache: {is: function, order: [rows, length], takes: [rows, length], needs: [rows, length]}
maxtrn.layers.MixerConfig.flops: {is: function, order: [length], takes: [length], needs: [length]}
maxtrn.layers.MixerConfig.attention_sizes: {is: function}
maxtrn.layers.MixerConfig.rotary: {is: value}
maxtrn.layers.MLPConfig: {is: class}
maxtrn.layers.MLPConfig.build: {is: function, order: [rngs], takes: [rngs], needs: [rngs]}
maxtrn.layers.MLPConfig.flops: {is: function, order: [length], takes: [length], needs: [length]}
maxtrn.layers.MLPConfig.sizes: {is: function}
maxtrn.layers.AttentionConfig: {is: class}
maxtrn.layers.AttentionConfig.__init__: {is: function, takes: [width, heads, kv_heads, head_dim, std, out_std, causal, window, bias, out_bias, head_norm_eps, zero_centered_norms, scale, output_gate, dropout, rotary, adds_values, values_name, sinks, norms_all_heads, value_norm_eps, keys_as_values, shares, reuses], needs: [width, heads, kv_heads, head_dim, std, out_std]}
maxtrn.layers.DenseConfig: {is: class}
maxtrn.layers.DenseConfig.__init__: {is: function, takes: [width, hidden, std, out_std, activation, bias, dropout], needs: [width, hidden, std, out_std]}
maxtrn.layers.ExpertsConfig: {is: class}
maxtrn.layers.ExpertsConfig.__init__: {is: function, takes: [width, hidden, experts, k, std, out_std, capacity_factor, scales_lone_gate, router_config, activation, bias, expert_scales, shared_hidden, shared_gate, balance_weight, router_z_weight], needs: [width, hidden, experts, k, std, out_std]}
maxtrn.layers.RouterConfig: {is: class}
maxtrn.layers.RouterConfig.__init__: {is: function, takes: [scoring, normalize_gates, gate_scale, groups, groups_per_token, selection_bias, bias_rate]}
maxtrn.layers.ClampedSwiGLU: {is: class}
maxtrn.layers.ClampedSwiGLU.__init__: {is: function, order: [limit, alpha], takes: [limit, alpha]}
maxtrn.layers.DeltaNetConfig: {is: class}
maxtrn.layers.DeltaNetConfig.__init__: {is: function, takes: [width, key_heads, value_heads, key_dim, value_dim, std, out_std, taps, norm_eps], needs: [width, key_heads, value_heads, key_dim, value_dim, std, out_std]}
maxtrn.layers.RotaryConfig: {is: class}
maxtrn.layers.RotaryConfig.__init__: {is: function, order: [width, theta, scaling_type, scaling_numbers, interleaved], takes: [width, theta, scaling_type, scaling_numbers, interleaved], needs: [width]}
maxtrn.layers.RotaryConfig.rotation_at: {is: function, order: [positions, segments], takes: [positions, segments], needs: [positions]}
maxtrn.layers.Context: {is: class}
maxtrn.layers.Context.positions: {is: value}
maxtrn.layers.Context.segments: {is: value}
maxtrn.layers.Context.is_token: {is: value}
maxtrn.layers.Context.rotation: {is: function, order: [rotary], takes: [rotary], needs: [rotary]}
maxtrn.parallel.zigzag.to_zigzag: {is: function, order: [x], takes: [x, '*'], needs: [x]}
maxtrn.parallel.zigzag.from_zigzag: {is: function, order: [x], takes: [x, '*'], needs: [x]}
maxtrn.models.transformer.Transformer: {is: class}
maxtrn.models.transformer.Transformer.defaults: {is: value}
maxtrn.models.transformer.Transformer.hugging_face: {is: value}
maxtrn.models.transformer.Transformer.post_norm: {is: value}
maxtrn.models.transformer.Transformer.qkv_bias: {is: value}
maxtrn.models.transformer.Transformer.head_norm: {is: value}
maxtrn.models.transformer.Transformer.causal: {is: value}
maxtrn.models.transformer.Transformer.block: {is: value}
maxtrn.models.transformer.Transformer.accepts: {is: value}
maxtrn.models.transformer.Transformer.layer_configs: {is: function, order: [shape], takes: [shape], needs: [shape]}
maxtrn.models.transformer.Transformer.weights_by_group: {is: function, order: [shape, weights], takes: [shape, weights], needs: [shape, weights]}
maxtrn.models.mapping.Architecture: {is: class}
maxtrn.models.mapping.Architecture.__init__: {is: function, order: [model_type, stem, prefix, options, weights, language_models, rotary, fixed, inert, copies, buffers, other_heads, read, write, classifier, unused, renamed, other_types, wrappers], takes: [model_type, stem, prefix, options, weights, language_models, rotary, fixed, inert, copies, buffers, other_heads, read, write, classifier, unused, renamed, other_types, wrappers], needs: [model_type, stem, prefix, options, weights]}
maxtrn.models.mapping.Option: {is: class}
maxtrn.models.mapping.Option.__init__: {is: function, order: [ours, default, values, 'null'], takes: [ours, default, values, 'null'], needs: [ours]}
maxtrn.models.mapping.Rotary: {is: class}
maxtrn.models.mapping.Rotary.__init__: {is: function, order: [theta, theta_key, fraction, fraction_key, window_theta, window_theta_key, scaling, original_length, kinds, inert], takes: [theta, theta_key, fraction, fraction_key, window_theta, window_theta_key, scaling, original_length, kinds, inert]}
maxtrn.models.mapping.Weight: {is: class}
maxtrn.models.mapping.linear: {is: function, order: [ours, theirs, transposed], takes: [ours, theirs, transposed, '**'], needs: [ours, theirs]}
maxtrn.models.mapping.norm: {is: function, order: [ours, theirs], takes: [ours, theirs], needs: [ours, theirs]}
maxtrn.models.mapping.table: {is: function, order: [ours, theirs], takes: [ours, theirs], needs: [ours, theirs]}
maxtrn.models.mapping.SIZES: {is: value}
maxtrn.models.mapping.UNGATED: {is: value}
maxtrn.config.presets.Shape: {is: class}
maxtrn.config.presets.Shape.vocab_size: {is: value}
maxtrn.config.presets.Shape.width: {is: value}
maxtrn.config.presets.Shape.layers: {is: value}
maxtrn.config.presets.Shape.labels: {is: value}
maxtrn.config.schema.OptimizerConfig: {is: class}
maxtrn.config.schema.PICKABLE: {is: value}
maxtrn.kernels.launch.launch: {is: function, order: [kernel], takes: [kernel, '*', '**'], needs: [kernel]}
maxtrn.kernels.launch.nki_refusal: {is: function}
maxtrn.kernels.mlp.on_one_device: {is: function, order: [x, gate, up, down], takes: [x, gate, up, down], needs: [x, gate, up, down]}
maxtrn.kernels.interpreter.install: {is: function}
maxtrn.kernels.interpreter.is_installed: {is: function}
maxtrn.kernels.interpreter.profile: {is: function, order: [kernel], takes: ['*', '**'], needs: [kernel]}
maxtrn.kernels.interpreter.measure: {is: function, order: [kernel], takes: ['*', '**'], needs: [kernel]}
maxtrn.kernels.interpreter.simulate_ranks: {is: function, order: [kernel, arguments], takes: ['**'], needs: [kernel, arguments]}
maxtrn.kernels.interpreter.target: {is: function, order: [name], takes: [name], needs: [name]}
maxtrn.kernels.interpreter.KernelError: {is: class}
maxtrn.kernels.interpreter.Report: {is: class}
maxtrn.kernels.interpreter.Report.outputs: {is: value}
maxtrn.kernels.interpreter.Report.instructions: {is: value}
maxtrn.kernels.interpreter.Report.by_instruction: {is: value}
maxtrn.kernels.interpreter.Report.sbuf_bytes: {is: value}
maxtrn.kernels.interpreter.Report.psum_bytes: {is: value}
maxtrn.kernels.interpreter.Report.sbuf_capacity: {is: value}
maxtrn.kernels.interpreter.Report.psum_capacity: {is: value}
maxtrn.kernels.interpreter.Report.estimate: {is: value}
maxtrn.kernels.interpreter.Report.hbm_bytes: {is: value}
maxtrn.kernels.interpreter.Report.dma_bytes: {is: value}
maxtrn.kernels.interpreter.Report.matmul_flops: {is: value}
maxtrn.kernels.interpreter.Report.transpose_flops: {is: value}
maxtrn.kernels.interpreter.Estimate: {is: class}
maxtrn.kernels.interpreter.Estimate.busy_seconds: {is: value}
maxtrn.kernels.interpreter.Estimate.assumed_seconds: {is: value}
maxtrn.kernels.interpreter.Estimate.bound_engine: {is: value}
maxtrn.kernels.interpreter.Estimate.bound_seconds: {is: value}
maxtrn.kernels.interpreter.Estimate.lines: {is: value}
