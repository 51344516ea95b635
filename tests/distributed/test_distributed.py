import os
import subprocess
import sys
from pathlib import Path

import pytest

import attn8
from oracle import inputs

HERE = Path(__file__).parent
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_match_one_process_and_fail_clearly(tmp_path, size):
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(HERE.parent)}
    commands = [
        [sys.executable, HERE / "ranks.py", tmp_path / "store", str(rank), str(size)]
        for rank in range(size)
    ]
    ranks = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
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
