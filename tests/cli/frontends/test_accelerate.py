"""`paceline accelerate`, and the same command lines under `accelerate launch`."""

import json
import socket

import pytest

from paceline.cli.frontends import accelerate
from paceline.job.errors import UsageError
from support.launchers import CHOSEN, assert_same, assert_takes_every_option, seen_by_workers
from support.sandbox import BIN, PACELINE

OURS = [PACELINE, "accelerate", "launch"]
THEIRS = [BIN / "accelerate", "launch"]

ON_CPUS = """\
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_CPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
machine_rank: 0
use_cpu: true
"""
DDP = """\
compute_environment: LOCAL_MACHINE
debug: true
distributed_type: MULTI_GPU
downcast_bf16: 'no'
dynamo_config:
  dynamo_backend: INDUCTOR
  use_fullgraph: true
enable_cpu_affinity: true
gpu_ids: all
machine_rank: 0
main_training_function: main
mixed_precision: fp16
num_machines: 1
num_processes: 8
rdzv_backend: c10d
same_network: true
tpu_env: []
tpu_use_cluster: false
use_cpu: false
"""
FSDP = """\
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: Block,Head
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_min_num_params: 1_000
  fsdp_ignored_modules: null
  fsdp_offload_params: true
  activation_checkpointing: yes
parallelism_config:
  parallelism_config_cp_size: 2
mixed_precision: bf16
num_processes: 2
"""
DEEPSPEED = """\
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: 1.0
  offload_optimizer_device: cpu
  offload_param_device: nvme
  offload_param_nvme_path: /nvme
  zero3_init_flag: true
  zero3_save_16bit_model: false
  zero_stage: 3
mixed_precision: bf16
num_processes: 2
"""
ALONE = '{"distributed_type": "NO", "fp16": true, "dynamo_backend": "EAGER", "use_cpu": true}'
MEGATRON = """\
distributed_type: MEGATRON_LM
megatron_lm_config:
  megatron_lm_tp_degree: 2
  megatron_lm_sequence_parallelism: true
  megatron_lm_hidden_dropout: 0.1
num_processes: 2
"""
TWO = "--num_machines 2 --main_process_ip 127.0.0.1 --main_process_port {port} --machine_rank"
FILE = "--config_file c.yaml"
NOSSH = "--deepspeed_multinode_launcher nossh --deepspeed_hostfile hosts"


def case(name, config, *lines):
    return pytest.param(config, lines, id=name)


@pytest.fixture
def box(box):
    box.env["HF_HOME"] = str(box.root / "hf")
    # `accelerate launch` copies each variable to its name in upper case.
    box.env = {name: value for name, value in box.env.items() if name.isupper()}
    return box


@pytest.fixture
def translate(tmp_path, monkeypatch):
    """What a command line and a config file come to, with nothing started."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as `import deepspeed` leaves it

    def translate(config, line=""):
        flags = line.split()
        if config is not None:
            data = config if isinstance(config, bytes) else config.encode()
            (tmp_path / "c.yaml").write_bytes(data)
            flags += FILE.split()
        return accelerate.translate([*flags, "t.py"])

    return translate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "lines"),
    [
        case(
            "ddp",
            DDP,
            f"{FILE} --num_processes 2 --main-process-port {{port}} --max_restarts 2 --role w "
            "-m t --x $local_rank -- y",
        ),
        case("fsdp", FSDP, f"{FILE} --fsdp_offload_params false t.py"),
        case("deepspeed", DEEPSPEED, f"{FILE} --zero_stage 2 t.py"),
        case("megatron", MEGATRON, f"{FILE} --num_cpu_threads_per_process 3 t.py"),
        case("alone", ALONE, f"{FILE} --num_processes 2 t.py $$"),
        case("no file", "", "--use_fsdp --num_processes 2 --enable_cpu_affinity --debug t.py"),
        case("flags choose", FSDP, f"{FILE} --use_deepspeed --mixed_precision no t.py"),
        case("machines", DEEPSPEED, *(f"{FILE} {TWO} {n} --num_processes 4 t.py" for n in (0, 1))),
    ],
)
def test_workers_see_the_same(box, config, lines):
    box.write("c.yaml", config)
    chosen = set(CHOSEN)
    if len(lines) == 1 and "{port}" in lines[0]:
        chosen -= {"MASTER_ADDR", "MASTER_PORT"}
    ours = seen_by_workers(box, OURS, lines, chosen)
    # Left to itself it would take port 29500, which tests that run side by side cannot share.
    theirs = seen_by_workers(box, [*THEIRS, "--main_process_port", box.port], lines, chosen)
    if "alone" in theirs:
        theirs["alone"]["WORLD_SIZE"] = "1"
    assert_same(ours, theirs)


def test_every_option_of_accelerates_parser_is_taken():
    from accelerate.commands.launch import launch_command_parser

    assert_takes_every_option(accelerate.SYNTAX, launch_command_parser())


@pytest.mark.parametrize("mode", ["--use_fsdp", "--use_megatron_lm", "--use_deepspeed"])
@pytest.mark.parametrize("with_values", [False, True], ids=["defaults", "values"])
def test_every_option_sets_the_variable_that_accelerate_sets(
    translate, monkeypatch, mode, with_values
):
    """Against the real functions, since the real command takes FP8 only with a GPU's libraries."""
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import launch

    parser, words = launch_command_parser(), [mode, "--mixed_precision=fp8", "--num_processes=2"]
    words += ["--use_parallelism_config"] * (mode == "--use_fsdp")
    carried = {option.name for option in accelerate.carried.OPTIONS}
    for action in parser._actions if with_values else ():
        if action.dest == "fp8_override_linear_precision":
            words.append(f"--{action.dest}=1,0,1")
        elif action.dest in carried and action.nargs == 0:
            words.append(f"--{action.dest}")
        elif action.dest in carried:
            number = "2" if action.type in (int, float) else "1"
            words.append(f"--{action.dest}={action.choices[-1] if action.choices else number}")
    ours = translate(None, " ".join(words)).settings["env"].value

    monkeypatch.setattr("accelerate.commands.launch.default_config_file", "")
    monkeypatch.setattr(launch, "is_fp8_available", lambda: True)
    monkeypatch.setattr(launch, "is_port_in_use", lambda _: False)
    args = _validate_launch_command(parser.parse_args([*words, "t.py"]))[0]
    args.deepspeed_fields_from_accelerate_config = ""
    if mode == "--use_deepspeed":
        theirs = launch.prepare_deepspeed_cmd_env(args)[1]
    else:
        theirs = launch.prepare_multi_gpu_env(args)

    def meaning(variables):
        truths = {"1": "true", "0": "false"}
        return {name: truths.get(value, value.lower()) for name, value in variables.items()}

    assert meaning({**launch.os.environ, **ours}) == meaning(theirs)


@pytest.mark.slow
def test_an_accelerate_script_trains_on_two_cpu_workers(box):
    box.write("c.yaml", ON_CPUS)
    box.script("""
        import torch
        from accelerate import Accelerator
        accelerator = Accelerator()
        model = torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        torch.manual_seed(accelerator.process_index)
        for _ in range(3):
            accelerator.backward(model(torch.randn(2, 4)).sum())
            optimizer.step()
            optimizer.zero_grad()
        weights = sum(x.sum().item() for x in model.parameters())
        print(accelerator.num_processes, accelerator.mixed_precision, type(model).__name__, weights)
        accelerator.end_training()
    """)
    result = box.paceline("accelerate", "launch", *FILE.split(), "train.py")
    first, second = result.out.splitlines()
    assert first == second and first.startswith("2 bf16 DistributedDataParallel ")
    assert "warm start" in result.err
    alone = box.paceline("accelerate", "--cpu", "train.py")
    assert alone.out.startswith("1 no Linear ")


def test_the_default_file_a_warm_restart_and_a_named_cause(box):
    box.write("hf/accelerate/default_config.yaml", ON_CPUS, box.root)
    box.install("lib", "import os; SEEN = os.environ['ACCELERATE_MIXED_PRECISION']")
    box.script("""
        import lib, helpers
        if not helpers.attempt:
            assert helpers.rank == 0, "bad batch"
            helpers.forever()
        print(lib.SEEN)
    """)
    result = box.paceline("accelerate", "--max-restarts", "1", "train.py")
    assert result.out == "bf16\nbf16\n"
    assert "attempt 1: 2 workers, warm start" in result.err and "left out" not in result.err
    assert "rank 1 raised AssertionError: bad batch" in box.paceline("why").out
    cold = box.paceline("accelerate", "--cold", "train.py", code=1)
    assert "cold start" in cold.err


def test_one_process_does_not_look_distributed(box):
    (seen,) = seen_by_workers(box, OURS, ["t.py $$"]).values()
    assert seen["argv"] == ["$$"] and seen["ACCELERATE_USE_CPU"] == "False"
    assert not seen.keys() & {"RANK", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}


def test_deepspeeds_nossh_takes_its_nodes_from_the_hostfile(box):
    box.write("c.yaml", DEEPSPEED)
    box.write("hosts", "localhost slots=4\n127.0.0.1 slots=4")
    seen = seen_by_workers(box, OURS, [f"{FILE} {NOSSH} {TWO} {n} t.py" for n in (0, 1)])
    assert sorted(seen) == ["0", "1"] and seen["1"]["argv"] == ["--local_rank=0"]
    assert seen["1"]["CROSS_RANK"] == "1" and seen["1"]["ACCELERATE_USE_DEEPSPEED"] == "true"


@pytest.mark.parametrize("frontend", ["accelerate", "deepspeed"])
def test_the_command_needs_none_of_the_libraries(box, frontend):
    for name in ("torch", "accelerate", "deepspeed", "yaml", "psutil"):
        box.install(name, "raise SystemExit('imported')")
    box.write("c.yaml", FSDP)
    box.script("print('ran')")
    flags = FILE if frontend == "accelerate" else "--hostfile /dev/null --num_gpus 2"
    assert box.paceline(frontend, *flags.split(), "--cold", "train.py").out == "ran\nran\n"


@pytest.mark.parametrize(
    ("line", "gpus", "procs"),
    [
        ("", "0,1,2", 3),
        ("--num_processes 2", "0,1,2", 2),
        ("--cpu", "0,1,2", 1),
        ("--cpu --num_processes 2", "", 2),
        ("--num_processes 2", "", 1),
    ],
)
def test_the_number_of_workers_with_no_file(translate, monkeypatch, line, gpus, procs):
    found = accelerate.devices.Devices(gpus.split(",") if gpus else [], "", "")
    monkeypatch.setattr(accelerate.devices, "visible", lambda _: found)
    assert translate(None, line).settings["procs"].value == procs


@pytest.mark.parametrize("ids", ["4,5", "'[4, 5]'", "[4, 5]"])
def test_gpu_ids_narrow_the_devices(translate, ids):
    variables = translate(f"{FSDP}gpu_ids: {ids}").settings["env"].value
    assert variables["CUDA_VISIBLE_DEVICES"] == "4,5"


def test_a_file_is_read_however_it_was_saved(translate):
    as_json = {"distributed_type": "MULTI_CPU", "mixed_precision": "bf16", "num_processes": 2}
    expected = translate(ON_CPUS).settings["env"]
    for saved in (
        ON_CPUS.replace("\n", "\r\n").encode("utf-8-sig"),
        f"---\n# mine\n{ON_CPUS.replace('true', 'Yes')}gpu_ids:\n",
        json.dumps(as_json, indent="\t"),
    ):
        call = translate(saved)
        assert call.settings["env"] == expected and call.settings["procs"].value == 2


@pytest.mark.parametrize(
    ("config", "line", "said"),
    [
        (FSDP.replace("offload", "ofload"), "", "c.yaml:9: unknown key 'fsdp_ofload_params'"),
        (FSDP, f"{TWO.format(port=1)} 0 --num_processes 5", "so each starts 2"),
        (None, "--num_processes 2", "--num_processes: one process is started"),
    ],
)
def test_what_is_warned_of(translate, config, line, said):
    (warning,) = translate(config, line).warnings
    assert said in warning


def test_a_port_that_is_taken_gives_way_to_a_free_one(translate):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        call = translate(FSDP, f"--main_process_port {taken.getsockname()[1]}")
    assert "is taken" in call.warnings[0] and "MASTER_PORT" not in call.extras["variables"]


@pytest.mark.parametrize(
    ("config", "line", "said"),
    [
        (ON_CPUS + "num_proceses: 2", "", "c.yaml:8: unknown key 'num_proceses'. Did you mean"),
        (ON_CPUS[:-3], "", "c.yaml:7: use_cpu: got 'tr'"),
        (ON_CPUS[:-6], "", "c.yaml:7: the last key has no value. If the file was cut off"),
        (ON_CPUS[:-9], "", "c.yaml:7: not valid YAML.* cut off"),
        (ON_CPUS.partition("num_proc")[0], "", "c.yaml:4: there is no num_processes. If the file"),
        (ON_CPUS.partition("distrib")[0], "", "c.yaml:1: there is no distributed_type"),
        (ON_CPUS.partition("_CPU")[0], "", "c.yaml:2: distributed_type: got 'MULTI'"),
        (DDP.partition("ue\ntpu_env")[0], "", "c.yaml:16: same_network: got 'tr'"),
        (ALONE[:-9], "", "c.yaml:1: not valid YAML.* cut off"),
        ("", "", "c.yaml:1: this is not a mapping"),
        (ON_CPUS + "fsdp_config: 2", "", "c.yaml:8: fsdp_config: this is not a mapping"),
        (FSDP.replace("1_000", "1e8"), "", "c.yaml:7: fsdp_min_num_params: got '1e8'"),
        ("compute_environment: AMAZON_SAGEMAKER\nregion: x", "", "c.yaml:1: .*--on sagemaker"),
        ("distributed_type: XLA", "", "c.yaml:1: distributed_type: XLA is not supported"),
        (ON_CPUS + "mpirun_config:\n  mpirun_hostfile: h", "", "c.yaml:9: mpirun_hostfile: "),
        (None, "--config_file absent.yaml", "absent.yaml: cannot read it"),
        (None, "--tpu", "--tpu: TPUs are not supported"),
        (None, "--cpu --use_fsdp", "--use_fsdp: this cannot go with --cpu"),
        (None, "--mixed_precision bf61", "Did you mean 'bf16'"),
        (None, "--num_proceses 2", "did you mean --num_processes"),
        (None, "--gpu_ids first", "--gpu_ids: got 'first'"),
        (None, "-m --no_python", "--module: this option runs Python"),
        (None, "config", "Run: accelerate config"),
        (FSDP, "--num_machines 2", "Add --main_process_ip"),
        (FSDP, "--num_machines 3", "num_processes: 3 machines cannot share 2"),
        (FSDP, f"{TWO.format(port=1)} 2", "--machine_rank: got '2'"),
        (FSDP, f"{TWO.format(port=0)} 0", "--main_process_port: the other nodes cannot know"),
        (FSDP, "--rdzv_backend etcd", "--rdzv_backend: 'etcd' is not supported"),
        (DEEPSPEED.replace("standard", "pdsh"), "--num_machines 2", "c.yaml:3: .*Add --on ssh"),
        (DEEPSPEED, f"--num_machines 2 {NOSSH}", "--deepspeed_hostfile: nossh needs a hostfile"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_refused(translate, config, line, said):
    with pytest.raises(UsageError, match=said):
        translate(config, line)


def test_a_refusal_is_one_line_and_starts_nothing(box):
    box.write("c.yaml", FSDP.replace("offload", "ofload"))
    assert "no script 'absent.py'" in box.refused("accelerate", *FILE.split(), "absent.py")
    assert "Try: paceline accelerate launch" in box.refused("accelerate", "launch")
