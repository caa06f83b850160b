"""The options of `accelerate launch`."""

from __future__ import annotations

from paceline.cli.frontends import accelerate_variables
from paceline.cli.frontends.flags import LauncherOption

_TPU_ONLY = "This has no effect, since it is for TPUs."
_SAGEMAKER_ONLY = "This has no effect, since it is for SageMaker."
_NOT_PASSED_ON = "This has no effect, just as under accelerate launch."

OPTIONS = (
    LauncherOption(
        "--config_file",
        None,
        "A YAML or JSON config file. Default: the one that `accelerate config` saved.",
    ),
    LauncherOption("--cpu", False, "Train on CPUs."),
    LauncherOption("--multi_gpu", False, "Start a worker for each GPU."),
    LauncherOption("--use_deepspeed", False, "Train with DeepSpeed."),
    LauncherOption("--use_fsdp", False, "Train with FSDP."),
    LauncherOption("--use_megatron_lm", False, "Train with Megatron-LM."),
    LauncherOption("--use_parallelism_config", False, "Pass on the parallelism_config options."),
    LauncherOption("--mixed_precision", "no", "The mixed precision: no, fp16, bf16 or fp8."),
    LauncherOption("--num_processes", None, "The number of workers on all machines together."),
    LauncherOption(
        "--num_machines", "1", "The number of machines. Run this command on each, or give --on ssh."
    ),
    LauncherOption("--machine_rank", "0", "This machine's place in the job, counted from 0."),
    LauncherOption("--main_process_ip", None, "The address of the first machine."),
    LauncherOption(
        "--main_process_port",
        None,
        "The first machine's port. A job on one machine takes a free port by default.",
    ),
    LauncherOption("--gpu_ids", "all", "The GPUs to use, such as 0,2."),
    LauncherOption("--num_cpu_threads_per_process", None, "Set OMP_NUM_THREADS."),
    LauncherOption("--enable_cpu_affinity", False, "Set ACCELERATE_CPU_AFFINITY."),
    LauncherOption("--debug", False, "Set ACCELERATE_DEBUG_MODE."),
    LauncherOption("--module", False, "Run a module in place of a script.", ("-m",)),
    LauncherOption("--no_python", False, "Run a program in place of a Python script."),
    LauncherOption(
        "--max_restarts",
        "0",
        "How many times the job is restarted, counted over all nodes. It can also be auto.",
    ),
    LauncherOption("--rdzv_backend", "static", "How the nodes find each other: static or c10d."),
    LauncherOption("--rdzv_conf", "", "This means the same as for torchrun."),
    LauncherOption("--role", "default", "This means the same as for torchrun."),
    LauncherOption("--tee", "0", "This means the same as for torchrun.", ("-t",)),
    LauncherOption("--log_dir", None, "This means the same as for torchrun."),
    LauncherOption(
        "--deepspeed_multinode_launcher",
        "pdsh",
        "On several machines with no --on, this must be standard or nossh.",
    ),
    LauncherOption(
        "--deepspeed_hostfile", None, "This is used with --deepspeed_multinode_launcher nossh."
    ),
    LauncherOption(
        "--deepspeed_inclusion_filter",
        "",
        "This is used with --deepspeed_multinode_launcher nossh.",
    ),
    LauncherOption(
        "--deepspeed_exclusion_filter",
        "",
        "This is used with --deepspeed_multinode_launcher nossh.",
    ),
    *accelerate_variables.OPTIONS,
    LauncherOption("--offload_optimizer_nvme_path", None, _NOT_PASSED_ON),
    LauncherOption("--offload_param_nvme_path", None, _NOT_PASSED_ON),
    LauncherOption(
        "--monitor_interval", "0.1", "This has no effect, since Paceline notices an exit at once."
    ),
    LauncherOption(
        "--same_network",
        False,
        "This has no effect, since Paceline takes addresses from the connections.",
    ),
    LauncherOption(
        "--quiet",
        False,
        "This has no effect, since Paceline shows only the cause of a failure.",
        ("-q",),
    ),
    LauncherOption("--main_training_function", None, _TPU_ONLY),
    LauncherOption("--downcast_bf16", False, _TPU_ONLY),
    LauncherOption("--no_tpu_cluster", False, _TPU_ONLY),
    LauncherOption("--tpu_use_sudo", False, _TPU_ONLY),
    LauncherOption("--aws_access_key_id", None, _SAGEMAKER_ONLY),
    LauncherOption("--aws_secret_access_key", None, _SAGEMAKER_ONLY),
    LauncherOption("--tpu", False, "This is not supported."),
    LauncherOption("--tpu_cluster", False, "This is not supported."),
    LauncherOption("--vm", None, "This is not supported."),
    LauncherOption("--env", None, "This is not supported."),
    LauncherOption("--mpirun_hostfile", None, "This is not supported."),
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
