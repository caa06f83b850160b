"""Kills the scripts of `gpu_cases.py`, whose snapshots are copied beside their next steps."""

import pytest

from support import journals
from support.journals import kill_each

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _scripts(box):
    journals.copy_scripts(box.work)


@pytest.mark.parametrize(
    "case",
    [
        "compiled_optimizer",
        "graphed_forward",
        "foreach",
        "bfloat16",
        "channels_last",
        "gradient_scaler",
        "closure",
        "weights_move_before_the_closure",
        "clamped_through_data",
        "averaged_model",
        "cuda_graph",
        "cuda_graph_from_disk",
        "captures_in_mid_training",
        "refused_pinning",
        "own_stream",
        "partly_on_the_host",
        "atomic_adds",
    ],
)
def test_a_killed_script_goes_on_from_a_snapshot_and_ends_as_if_unbroken(box, case):
    kill_each(box, "gpu_cases.py", case, options=())


def test_two_ranks_share_the_copy(box):
    kill_each(box, "gpu_cases.py", "two_ranks", procs=2, options=())
