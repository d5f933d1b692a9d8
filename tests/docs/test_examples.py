import runpy

import pytest

import fastuda
from tests.support import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / name))


def test_own_folders(domains, tmp_path, capsys):
    pytest.importorskip("onnxscript")
    example("own_folders.py")["adapt"](*domains, tmp_path, backbone="small_cnn", image_size=14, steps=40)
    assert "blue/0.png: blue" in capsys.readouterr().out
    assert (tmp_path / "model.onnx").exists()
    assert (tmp_path / "report.html").exists()


def test_own_loop(capsys):
    example("own_loop.py")
    assert int(capsys.readouterr().out.split()[-1].rstrip("%")) > 90


def test_new_term(toy, tmp_path):
    example("new_term.py")
    run = fastuda.train(**toy, method="coral+ncl", coral={"weight": 2}, out=tmp_path)
    assert '"coral.distance"' in (run.folder / "log.jsonl").read_text()
    assert run.config.terms["coral"]["weight"] == 2
