import re
import runpy
import shutil
from pathlib import Path

import pytest

import fastuda
from tests.support import ROOT, cli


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


def test_new_method(toy, tmp_path):
    plugin = ROOT / "docs" / "examples" / "new_method.py"
    run = fastuda.train(**toy | {"steps": 30}, method="selftrain", plugin=plugin, out=tmp_path)
    assert "selftrain.cross_entropy" in run.files.log()[-1]
    assert run.metrics["accuracy"] > 80
    assert plugin.read_text().partition("class SelfTrain")[2] in (ROOT / "docs" / "extending.md").read_text()


def test_the_guide(domains, tmp_path, monkeypatch):
    """Each of its commands, on a backbone that needs no download, and then its server."""
    monkeypatch.chdir(tmp_path)
    for name, domain in zip(("studio", "field"), domains, strict=True):
        shutil.copytree(domain, name)
    guide = (ROOT / "docs" / "guide.md").read_text()
    for command in re.findall("^fastuda (.*)", guide, re.MULTILINE):
        done = cli(*command.split(), *["--backbone=small_cnn", "--image-size=14"] * command.startswith("train"))
        assert done.code == 0, done.err
        if command.startswith("suggest"):
            heading, *rows = Path("labels.csv").read_text().splitlines()
            filled = [row + Path(row).parent.name for row in rows[:5]]
            Path("labels.csv").write_text("\n".join([heading, *filled, *rows[5:]]))
    assert fastuda.load("better").metrics["labelled_images"] == 27 - 5
    exec(re.search("```python(.*?)```", guide, re.DOTALL)[1], server := {})
    assert server["classify"](Path("field/red/3.png").read_bytes())["label"] == "red"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"), *ROOT.glob("kernels/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            file = page.parent / path if path else page
            assert file.exists(), (page.name, path)
            headings = re.findall("^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name
