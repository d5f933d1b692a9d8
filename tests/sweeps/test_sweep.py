import csv
import json
import signal
from statistics import mean, stdev

import pytest

import fastuda
from fastuda.api.sweeps.grid import Entry
from fastuda.api.sweeps.results import Results
from fastuda.recipes import read_benchmark
from fastuda.runtime.errors import Interrupted
from fastuda.training.loop import Loop
from tests.support import as_options, child_environment, cli


def test_a_sweep_continues_after_a_stop_and_skips_what_is_finished(toy, tmp_path, monkeypatch):
    grid = {"methods": ["source", "ncl"], "seeds": [0, 1], "vary": {"ncl.k": [2, 4]}, "out": tmp_path}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Loop, "_agreed", lambda loop, _: signal.SIGTERM * ("ncl" in loop.engine.step.trained["terms"]))
        fastuda.sweep(**grid, **toy)
    words = ["sweep", "--methods=source,ncl", "--seeds=0,1", "--vary=ncl.k=2,4", *as_options(toy), "--out", tmp_path]
    done = cli(*words)
    assert "6 runs, of which 2 are finished" in done.err
    runs = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*/ncl,ncl.k=2/*/metrics.json"))]
    assert [run["resumed_from"] for run in runs] == [[1], []]

    accuracies = [run["accuracy"] for run in runs]
    cell = f"{mean(accuracies):.1f} ± {stdev(accuracies):.1f}"
    assert list(csv.reader((tmp_path / "results.csv").read_text().splitlines()))[2] == ["ncl ncl.k=2", cell, cell]
    assert (tmp_path / "results.md").read_text() in done.out
    assert r"\toprule" in (tmp_path / "results.tex").read_text()
    again = cli(*words)
    assert (again.err.strip(), again.out) == ("6 runs, of which 6 are finished.", done.out)
    assert "steps was 12 and is now 13" in cli(*words, "--set=steps=13").err


def test_one_job_a_gpu(toy, tmp_path, monkeypatch):
    from fastuda.api.sweeps import runner

    given, run = [], runner.subprocess.run
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    monkeypatch.setattr(runner, "visible_gpus", lambda: ["3", "5"])
    monkeypatch.setattr(
        runner.subprocess,
        "run",
        lambda words, **options: given.append(options["env"]["CUDA_VISIBLE_DEVICES"]) or run(words, **options),
    )
    assert fastuda.sweep(methods=["source", "mcc"], out=tmp_path, **toy).rows == ["source", "mcc"]
    assert sorted(given) == ["3", "5"]


@pytest.mark.parametrize(
    "words", [["--methods=ncl,nope"], ["--vary=ncl.k=3,0"], ["--vary=bnm.fast=true"], ["--seeds=a"]]
)
def test_a_bad_grid_is_refused_before_any_run(toy, tmp_path, words):
    assert cli("sweep", *as_options(toy), *words, "--out", tmp_path / "out").code == 1
    assert not (tmp_path / "out").exists()


def test_the_pick_follows_the_score_and_passes_over_a_collapse():
    def finished(row, accuracy, information, collapse=None):
        scores = {"information": information, "nuclear_norm": -information}
        return Entry(row, "amazon:webcam", 0, {}), {"accuracy": accuracy, "scores": scores, "collapse": collapse}

    runs = [finished("source", 99.0, 1.0), finished("ncl", 50.0, 2.0), finished("entmin", 70.0, 3.0, "collapsed")]
    results = Results(runs, read_benchmark("office31"), "information")
    assert (results.picks(), results.picks("nuclear_norm")) == ({"amazon:webcam": "ncl"}, {"amazon:webcam": "source"})
    assert results.table()[2] == ["ncl", "50.0 (96.6)", "50.0", "96.6"]  # the published mean is over the same tasks


def test_a_mean_is_never_over_fewer_tasks_than_the_table_has():
    def run(task, seed, accuracy):
        return Entry("ncl", task, seed, {}), accuracy and {"accuracy": accuracy, "scores": {}, "collapse": None}

    runs = [run("a:b", 0, 90), run("a:b", 1, None), run("b:a", 0, None), run("b:a", 1, None)]
    assert Results(runs, None, "dev").table() == [
        ["accuracy", "a:b", "b:a", "mean"],
        ["ncl", "90.0 from 1 of 2 seeds", "-", "-"],
    ]


def test_names_stay_text_in_the_tables():
    name = "=[a](b)|<i>*_x_*:`y_z`\n"
    results = Results([(Entry("ncl", name, 0, {}), {"accuracy": 5, "scores": {}})], None, "dev")
    assert r"=\[a\](b)\|\<i\>\*\_x\_\*:\`y_z\`\\x0a" in results.text("md")
    assert results.text("csv").splitlines()[0] == "accuracy,'=[a](b)|<i>*_x_*:`y_z`\\x0a,mean"


def test_lists_that_are_given_must_be_there(toy, tmp_path):
    for name in ("amazon", "webcam"):
        (tmp_path / name).symlink_to(toy["source"])
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "amazon_list.txt").touch()
    with pytest.raises(fastuda.FastudaError, match=r"none of webcam_list\.txt, webcam in .*lists"):
        fastuda.sweep(recipe="office31", data=tmp_path, lists=tmp_path / "lists", tasks=["amazon:webcam"], out=tmp_path)
