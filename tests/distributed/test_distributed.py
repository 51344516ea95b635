import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch

import attn8
from attn8.distributed.ranks import Ranks
from oracle import inputs

HERE = Path(__file__).parent
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.mark.parametrize("script", ["ranks.py", "diffusers_ranks.py"])
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_match_one_process_fail_clearly_and_exit(tmp_path, size, script):
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(HERE.parent)}
    commands = [
        [sys.executable, HERE / script, tmp_path / "store", str(rank), str(size)]
        for rank in range(size)
    ]
    ranks = [
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for command in commands
    ]
    try:
        assert [rank.communicate(timeout=150)[0].split()[-1:] for rank in ranks] == [
            ["checked"]
        ] * size
        assert [rank.returncode for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        attn8.distributed.attention(*inputs())


def test_on_nccl_only_the_end_of_a_call_holds_the_host():
    group = {
        "get_rank": lambda _: 0,
        "get_world_size": lambda _: 2,
        "get_backend": lambda _: "nccl",
    }
    with mock.patch.multiple(torch.distributed, **group):
        ranks, work = Ranks(None, timedelta(seconds=5), torch.device("cuda")), mock.Mock()
    ranks.wait([work])
    assert work.wait.call_args_list == [mock.call()]
    ranks.finish()
    assert work.wait.call_args_list == [mock.call(), mock.call(timedelta(seconds=5))]
