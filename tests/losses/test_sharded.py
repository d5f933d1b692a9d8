from pathlib import Path

import pytest

from tests.support import torchrun

pytest.importorskip("triton")


@pytest.mark.parametrize("processes", [2, 4])
def test_the_sharded_loss_equals_the_whole_one_for_a_share_of_the_work(processes, tmp_path):
    done = torchrun(processes, Path(__file__).with_name("sharded.py"), tmp_path, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
    assert [float(file.read_text()) for file in tmp_path.iterdir()] == [1 / processes] * processes
