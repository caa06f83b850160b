"""The options of `accelerate launch`."""

from __future__ import annotations

from paceline.cli.frontends import accelerate_variables
from paceline.cli.frontends.flags import Option

_TPU_ONLY = "no effect: it is for TPUs"
_SAGEMAKER_ONLY = "no effect: it is for SageMaker"
_NOT_PASSED_ON = "no effect, as under accelerate launch"

OPTIONS = (
    Option("--config_file", None, "YAML or JSON; by default what `accelerate config` saved"),
    Option("--cpu", False, "train on CPUs"),
    Option("--multi_gpu", False, "a worker for each GPU"),
    Option("--use_deepspeed", False, "train with DeepSpeed"),
    Option("--use_fsdp", False, "train with FSDP"),
    Option("--use_megatron_lm", False, "train with Megatron"),
    Option("--use_parallelism_config", False, "pass on the parallelism_config options"),
    Option("--mixed_precision", "no", "no, fp16, bf16 or fp8"),
    Option("--num_processes", None, "workers on all machines together"),
    Option("--num_machines", "1", "this command is run on each"),
    Option("--machine_rank", "0", "this machine's place, from 0"),
    Option("--main_process_ip", None, "the first machine"),
    Option("--main_process_port", None, "on one machine, a free one by default"),
    Option("--gpu_ids", "all", "the devices to use, as in 0,2"),
    Option("--num_cpu_threads_per_process", None, "sets OMP_NUM_THREADS"),
    Option("--enable_cpu_affinity", False, "sets ACCELERATE_CPU_AFFINITY"),
    Option("--debug", False, "sets ACCELERATE_DEBUG_MODE"),
    Option("--module", False, "run a module", ("-m",)),
    Option("--no_python", False, "run a program"),
    Option("--max_restarts", "0", "for the whole job"),
    Option("--rdzv_backend", "static", "static or c10d"),
    Option("--rdzv_conf", "", "as for torchrun"),
    Option("--role", "default", "as for torchrun"),
    Option("--tee", "0", "as for torchrun", ("-t",)),
    Option("--log_dir", None, "as for torchrun"),
    Option("--deepspeed_multinode_launcher", "pdsh", "on several machines: standard or nossh"),
    Option("--deepspeed_hostfile", None, "for nossh"),
    Option("--deepspeed_inclusion_filter", "", "for nossh"),
    Option("--deepspeed_exclusion_filter", "", "for nossh"),
    *accelerate_variables.OPTIONS,
    Option("--offload_optimizer_nvme_path", None, _NOT_PASSED_ON),
    Option("--offload_param_nvme_path", None, _NOT_PASSED_ON),
    Option("--monitor_interval", "0.1", "not needed: exits are noticed at once"),
    Option("--same_network", False, "not needed: addresses come from the connections"),
    Option("--quiet", False, "not needed: one cause is shown", ("-q",)),
    Option("--main_training_function", None, _TPU_ONLY),
    Option("--downcast_bf16", False, _TPU_ONLY),
    Option("--no_tpu_cluster", False, _TPU_ONLY),
    Option("--tpu_use_sudo", False, _TPU_ONLY),
    Option("--aws_access_key_id", None, _SAGEMAKER_ONLY),
    Option("--aws_secret_access_key", None, _SAGEMAKER_ONLY),
    Option("--tpu", False, "not supported"),
    Option("--tpu_cluster", False, "not supported"),
    Option("--vm", None, "not supported"),
    Option("--env", None, "not supported"),
    Option("--mpirun_hostfile", None, "not supported"),
)

_NO_TPUS = "TPUs are not supported. Run such jobs with `accelerate launch`."
REFUSED = {
    "tpu": _NO_TPUS,
    "tpu_cluster": _NO_TPUS,
    "vm": _NO_TPUS,
    "env": "this is for TPU pods, which are not supported. Export the variable instead.",
    "mpirun_hostfile": (
        "Paceline starts the workers itself, with no mpirun. Remove this, and run the command on "
        "each machine with its --machine_rank."
    ),
}
