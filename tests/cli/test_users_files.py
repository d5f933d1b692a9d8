"""Nothing of the user's is lost or given away, and no name or moment gives a traceback."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import fastuda
from fastuda import FastudaError
from fastuda.runtime.text import command
from tests.support import COLORS, as_options, child_environment, cli, make_domain


@pytest.fixture(params=["predict", "export", "report", "sweep"])
def write(request, trained, toy, tmp_path):
    """A call that writes a file, and that file."""
    if request.param == "export":
        pytest.importorskip("onnxscript")
    file = tmp_path / {"export": "m.onnx", "report": "r.html"}.get(request.param, "results.csv")
    return {
        "predict": lambda: trained.write_predictions(toy["target"], file),
        "export": lambda: trained.export(file),
        "report": lambda: fastuda.report(trained, out=file),
        "sweep": lambda: fastuda.sweep(**toy, methods=["source"], out=tmp_path),
    }[request.param], file


def test_only_our_own_unchanged_output_is_replaced(write, tmp_path, monkeypatch):
    call, file = write

    def kept(content, message):
        file.write_bytes(content)
        with pytest.raises(FastudaError, match=f"{file.name} {message}"):
            call()
        assert file.read_bytes() == content

    for theirs in (b"path,label,confidence\r\na.jpg,red,0.9\r\n", b"accuracy,mine,mean\n1,2,3\n", b"\x08\x07"):
        kept(theirs, "exists and is not")
    file.unlink()
    call()
    ours = file.read_bytes()
    kept(ours.replace(b"source", b"sauced").replace(b"green", b"olive"), "has changed since")
    file.write_bytes(ours)
    monkeypatch.setenv("FASTUDA_CACHE", str(tmp_path / "as on another machine"))
    stamp = file.stat().st_ino
    call()
    assert file.stat().st_ino != stamp


def test_a_link_is_followed_and_a_pipe_is_left_alone(trained, toy, tmp_path):
    (tmp_path / "latest.csv").symlink_to(tmp_path / "real.csv")
    trained.write_predictions(toy["target"], tmp_path / "latest.csv")
    assert (tmp_path / "real.csv").exists()
    os.mkfifo(tmp_path / "pipe")
    assert "exists and is not" in cli("predict", trained.folder, toy["target"], "--out", tmp_path / "pipe").err


def test_a_folder_with_the_users_own_config_is_no_run(trained, toy, tmp_path):
    shutil.copy(trained.folder / "config.toml", tmp_path)
    with pytest.raises(FastudaError, match="not empty"):
        fastuda.train(recipe=tmp_path / "config.toml", out=tmp_path, resume=True)


def test_check_names_an_image_under_two_classes_and_keeps_its_sheet_out_of_the_data(toy, tmp_path, monkeypatch):
    source = shutil.copytree(toy["source"], tmp_path / "source")
    shutil.copy(source / "red" / "0.png", source / "blue" / "copy.png")
    Image.open(source / "red" / "1.png").save(source / "green" / "again.bmp")
    monkeypatch.chdir(source / "red")
    assert "would count as one of the images" in cli("check", source, toy["target"]).err
    assert fastuda.check(source, toy["target"], None).conflicts == [
        (f"{source}/blue/copy.png", f"{source}/red/0.png"),
        (f"{source}/green/again.bmp", f"{source}/red/1.png"),
    ]
    assert "under two classes" in cli("train", *as_options(toy | {"source": source}), "--out", tmp_path / "run").err


def test_odd_names_from_start_to_end(toy, tmp_path, monkeypatch):
    """The home folder holds names that are not UTF-8, and others that would steer a terminal."""
    monkeypatch.setenv("HOME", str(home := tmp_path / "private"))
    monkeypatch.chdir(tmp_path)
    names = dict(zip([os.fsdecode(b"caf\xe9"), "\x1b[2Jwiped", "turned\u202e"], COLORS.values(), strict=True))
    data = make_domain(home / "da\x07ta", 4, 0, colors=names)
    (data / "\x1b]0;title\x07.txt").touch()
    next(data.glob("c*/0.png")).rename(next(data.glob("c*")) / os.fsdecode(b"\xff\x9b.png"))
    (home / "recipe.toml").write_text("steps = 10")
    small = as_options({key: toy[key] for key in ("backbone", "image_size", "batch_size")})
    places = ["--source=~/da\x07ta", "--target=~/da\x07ta", "--recipe=~/recipe.toml"]
    for words in (
        ["check", "~/da\x07ta", data, "--sheet=~/views.png"],
        ["train", *places, *small, "--out=~/run"],
        ["sweep", *places, *small, "--methods=source", "--out=~/sweep"],
        ["eval", "~/run", data],
        ["predict", "~/run", data, "--out=~/p.csv"],
        ["report", "~/run", "--out=~/report.html"],
    ):
        done = cli(*words)
        assert (done.code, (done.out + done.err).replace("\n", "").isprintable()) == (0, True), done
    assert os.listdir(tmp_path) == ["private"]
    assert b"/caf\xe9/\xff\x9b.png," in (home / "p.csv").read_bytes()
    page = (home / "report.html").read_text()
    assert ("private" in page, str(tmp_path.parent) in page) == (False, False)
    done = cli("train", "--source", next(data.glob("c*")), "--target", data, "--out", "x")
    assert (done.code, done.err.count("\n"), r"caf\xe9 is not UTF-8" in done.err) == (1, 1, True)


def test_a_suggested_command_gives_the_shell_the_very_name():
    name = os.fsdecode(b"it's \\ a\x1b[0m\n\xff1")
    assert subprocess.check_output(["bash", "-c", command(name).replace("fastuda", "printf %s")]) == os.fsencode(name)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode, trained, toy, tmp_path):
    with mode():
        predictions = fastuda.train(recipe=trained.folder / "config.toml", out=tmp_path).predict(toy["target"])
    assert predictions == trained.predict(toy["target"])


def test_too_many_classes_are_refused_with_the_limit(toy, tmp_path):
    for number in range(10_001):
        (tmp_path / f"{number}.jpg").touch()
    (tmp_path / "list.txt").write_text("".join(f"{number}.jpg c{number}\n" for number in range(10_001)))
    with pytest.raises(FastudaError, match=r"10,001 class.*2 to 10,000"):
        fastuda.train(**toy | {"source": tmp_path / "list.txt"}, out=tmp_path / "run")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("moment", ["while importing torch", "while training"])
def test_ctrl_c_gives_one_line(moment, toy, tmp_path):
    words = [sys.executable, "-m", "fastuda", "train", *as_options(toy | {"steps": 10**6}), "--out", tmp_path]
    options = {"env": child_environment(), "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(["env", "--default-signal=INT", *words], **options)
    watched, sign = (
        (f"/proc/{process.pid}/maps", "libtorch") if "import" in moment else (tmp_path / "log.jsonl", "loss")
    )
    while not (os.path.exists(watched) and sign in Path(watched).read_text()):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (130, False)
    assert said.splitlines()[-1].startswith("Interrupted." if "import" in moment else "Stopped after step")
