"""DataFrames, data sets, shards and Parquet, against the same images in folders."""

import io
import json
import random
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fastuda
from fastuda.data.files import read_files
from fastuda.data.images import Decoder
from fastuda.data.readers import parquet, read_index
from fastuda.data.store import open_domain
from fastuda.loaders.choose import make_decoder
from fastuda.runs.journal import Journal
from tests.support import cli, needs_dali, picture, torchrun

pd, hf, wds = map(pytest.importorskip, ("pandas", "datasets", "webdataset"))


def files(folder):
    """In an order that is not the folder's."""
    return sorted(folder.glob("*/*.png"), key=lambda file: (file.name, file.parent.name), reverse=True)


def frame(folder, image=Path.read_bytes):
    return pd.DataFrame({"Image": map(image, files(folder)), "label": [file.parent.name for file in files(folder)]})


class Pairs(torch.utils.data.Dataset):
    classes = ("red", "blue", "green")

    def __init__(self, folder, image=Image.open):
        self.files, self.image = files(folder), image

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        return self.image(self.files[row]), torch.tensor(self.classes.index(self.files[row].parent.name))


def hugging_face(folder, embedded=True):
    images = [{"bytes": each.read_bytes() if embedded else None, "path": str(each)} for each in files(folder)]
    labels = [Pairs.classes.index(file.parent.name) for file in files(folder)]
    features = hf.Features({"photo": hf.Image(), "label": hf.ClassLabel(names=list(Pairs.classes))})
    return hf.Dataset.from_dict({"photo": images, "label": labels}, features)


def shards(folder, out):
    out.mkdir()
    with wds.ShardWriter(str(out / "part-%02d.tar"), maxcount=24, verbose=0) as writer:
        for key, file in enumerate(files(folder)):
            writer.write({"__key__": f"{key:03}", "png": file.read_bytes(), "json": {"label": file.parent.name}})
    return out


def parquet_files(folder, out):
    out.mkdir()
    for number in range(2):
        frame(folder)[number::2].to_parquet(out / f"{number}.parquet", row_group_size=5)
    return out


def saved(write, file):
    write(file)
    return file


def tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


def tar_of_folders(folder, out):
    with tarfile.open(out.with_suffix(".tar"), "w") as archive:
        archive.add(folder, "./photos")
    return out.with_suffix(".tar")


FORMS = {
    "frame of paths": lambda folder, out: frame(folder, str).set_index("Image"),
    "frame of bytes": lambda folder, out: frame(folder).assign(filename="gone.png", md5=b"0" * 16),
    "torch": lambda folder, out: Pairs(folder),
    "dicts": lambda folder, out: frame(folder).to_dict("records"),
    "hugging face": lambda folder, out: hugging_face(folder).with_format("torch"),
    "folder of shards": shards,
    "glob": lambda folder, out: shards(folder, out) / "*.tar",
    "braces": lambda folder, out: f"{shards(folder, out)}/part-{{00..01}}.tar",
    "tar of folders": tar_of_folders,
    "folder of parquet": parquet_files,
    "parquet of paths": lambda folder, out: saved(frame(folder, str).to_parquet, out.with_suffix(".parquet")),
    "hub parquet": lambda folder, out: saved(hugging_face(folder).to_parquet, out.with_suffix(".parquet")),
    "hub paths": lambda folder, out: saved(hugging_face(folder, False).to_parquet, out.with_suffix(".parquet")),
}


@pytest.fixture(scope="module")
def brief(toy):
    return toy | {"steps": 4, "method": "mcc", "checkpoint_every": 2}


@pytest.fixture(scope="module")
def from_folders(brief, tmp_path_factory):
    return fastuda.train(**brief, out=tmp_path_factory.mktemp("folders"))


def model(run):
    return (run.folder / "model.safetensors").read_bytes()


def in_form(form, brief, tmp_path):
    return {role: FORMS[form](brief[role], tmp_path / role) for role in ("source", "target")}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_model_of_the_folders(form, brief, from_folders, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTUDA_CACHE", str(tmp_path / "cache"))  # or the folders' pixels would serve
    data = in_form(form, brief, tmp_path)
    run = fastuda.train(**brief | data, test=data["target"], out=tmp_path / "run")
    assert model(run) == model(from_folders)
    assert run.evaluate(data["target"])["class_accuracy"] == from_folders.metrics["class_accuracy"]


def test_a_run_on_data_in_memory_says_so_and_resumes_when_given_it(brief, from_folders, tmp_path, monkeypatch):
    data, out = in_form("torch", brief, tmp_path), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "remove_checkpoints", lambda self: None)
        fastuda.train(**brief | data, out=out)
    for file in (out / "metrics.json", out / "model.safetensors", *out.glob("checkpoints/*4.safetensors")):
        file.unlink()
    assert 'source = "<source in memory>"' in (out / "config.toml").read_text()
    assert "source was data in memory" in cli("train", "--out", out, "--resume").err
    with pytest.raises(fastuda.FastudaError, match="source images have changed"):
        fastuda.train(data["target"], data["target"], out=out, resume=True)
    run = fastuda.train(**data, out=out, resume=True)
    assert (run.metrics["resumed_from"], model(run)) == ([2], model(from_folders))
    monkeypatch.setattr("fastuda.evaluation.figures.domain_map", lambda snapshot: "")
    assert "image not found" in fastuda.report(out).read_text()


@pytest.mark.parametrize("form", ["braces", "folder of parquet"])
def test_packed_images_are_found_again_by_name(form, brief, tmp_path, monkeypatch):
    data = in_form(form, brief, tmp_path)
    run = fastuda.train(**brief | data, out=tmp_path / "run")
    assert cli("train", "--out", run.folder, "--resume").code == 0
    monkeypatch.setattr("fastuda.evaluation.figures.domain_map", lambda snapshot: "")
    page = fastuda.report(run).read_text()
    assert ("data:image/jpeg" in page, "image not found" in page, str(tmp_path) in page) == (True, False, False)
    assert cli("predict", run.folder, data["target"], "--out", tmp_path / "p.csv").code == 0
    assert run.evaluate(tmp_path / "p.csv")["accuracy"] == 100
    assert fastuda.check(**data, sheet=tmp_path / "views.png").counts["red"] == (16, 9)


def test_two_processes_read_shards_and_memory(brief, tmp_path):
    script, settings = tmp_path / "job.py", brief | {"source": shards(brief["source"], tmp_path / "source")}
    script.write_text(
        "import json, pathlib, sys, fastuda\n"
        "settings = json.loads(sys.argv[1])\n"
        "target = [(file.read_bytes(), file.parent.name) for file in pathlib.Path(settings['target']).glob('*/*')]\n"
        "fastuda.train(**settings | {'target': target}, out=sys.argv[2])\n"
    )
    done = torchrun(2, script, json.dumps(settings, default=str), tmp_path / "run", FASTUDA_CACHE=str(tmp_path / "c"))
    assert done.returncode == 0, done.stderr
    run = fastuda.load(tmp_path / "run")
    assert (run.metrics["backends"]["processes"], run.metrics["labelled_images"]) == (2, 27)
    assert run.metrics["class_accuracy"] == run.evaluate(brief["target"])["class_accuracy"]


def encoded(seed, kind="PNG"):
    picture(seed).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


PNG = encoded(0)


@needs_dali
def test_dali_gets_a_shards_own_bytes(tmp_path, monkeypatch):
    contents = [encoded(0, "JPEG"), encoded(1)]
    samples = read_index(tar(tmp_path / "a.tar", zip(["a.jpg", "b.png"], contents, strict=True))).paths
    decoder, fed = make_decoder("dali", torch.device("cpu")), []
    run = decoder._run
    monkeypatch.setattr(decoder, "_run", lambda files, size: fed.extend(map(bytes, files)) or run(files, size))
    assert np.abs(decoder(samples, 16).astype(int) - Decoder()(samples, 16)).mean() < 1
    assert fed == contents


def test_shards_are_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("fastuda.data.images.cores", lambda: 2)
    shard = tar(tmp_path / "a.tar", ((f"{key}.png", encoded(key) + bytes(2**18)) for key in range(100)))
    tracemalloc.start()
    try:
        open_domain(read_files(read_index(shard)), None, 8, Decoder(), True)
        assert tracemalloc.get_traced_memory()[1] < shard.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_parquet_is_read_in_the_order_of_its_row_groups(tmp_path, monkeypatch):
    pd.DataFrame({"image": map(encoded, range(500, 560))}).to_parquet(tmp_path / "a.parquet", row_group_size=10)
    index, opened, reads = read_index(tmp_path), parquet._opened, []
    monkeypatch.setattr("fastuda.data.images.cores", lambda: 1)
    monkeypatch.setattr(parquet, "KEPT_BYTES", 0)
    monkeypatch.setattr(parquet, "_opened", lambda *arguments: reads.append(1) or opened(*arguments))
    open_domain(read_files(index), None, 8, Decoder(), True)
    assert len(reads) == 2 * 6  # once for the hashes, and once for the pixels


def test_a_rewritten_shard_or_an_edited_array_is_read_afresh(tmp_path):
    pixels = np.zeros((1, 8, 8, 3), np.uint8)

    def contents(seed):
        pixels[:] = seed
        return {
            read_files(read_index(each)).content
            for each in (pixels, tar(tmp_path / "a.tar", [("a.png", encoded(seed))]))
        }

    assert not contents(1) & contents(2)


def test_a_shard_does_not_name_the_class_that_fills_it(tmp_path):
    for label in "01":
        tar(tmp_path / f"{label}.tar", [("a.cls", label.encode()), ("._a.png", b""), ("a.png", PNG), ("a.txt", b"hi")])
    assert read_index(tmp_path).classes == ("0", "1")
    assert read_index(tmp_path / "1.tar").classes == ("1",)


def test_missing_labels_in_a_frame():
    for labels in ([3, None, 5], pd.array([3, pd.NA, 5], "Int64"), pd.Categorical(["3", None, "5"]), [3, -1, 5]):
        index = read_index(pd.DataFrame({"img": [picture(0)] * 3, "class": labels}))
        assert (index.classes, index.labels.tolist()) == (("3", "5"), [0, -1, 1])


def test_a_folder_of_images_may_have_an_archive_in_it(domains, tmp_path):
    tar(shutil.copytree(domains[1], tmp_path / "images") / "backup.tar", [("a.png", PNG)])
    assert len(read_index(tmp_path / "images")) == 27


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])
    return file


def packs(folder, *names):
    for name in names:
        tar(folder / name, [("a.png", PNG), ("a.cls", b"0"), ("b.png", PNG), ("b.cls", b"1")])
    return folder


def two_tables(folder):
    for heading in ("label", "class"):
        pd.DataFrame({"image": [PNG], heading: ["cat"]}).to_parquet(folder / f"{heading}.parquet")
    return folder


def named(dataset, *classes):
    dataset.classes = classes
    return dataset


def tensors(*columns):
    return torch.utils.data.TensorDataset(torch.zeros(2, 8, 8, 3, dtype=torch.uint8), *map(torch.tensor, columns))


BAD = {
    "cut short": lambda at, _: cut(tar(at / "a.tar", [("a.png", bytes(512)), ("b.png", PNG)]), 1024),
    "is compressed": lambda at, _: packs(at, "a.tar.gz"),
    "a.png twice": lambda at, _: tar(at / "a.tar", [("a.png", PNG)] * 2),
    "a.png and a.mask.png are one sample": lambda at, _: tar(at / "a.tar", [("a.png", PNG), ("a.mask.png", PNG)]),
    "b.cls has no image": lambda at, _: tar(at / "a.tar", [("a.png", PNG), ("b.cls", b"1")]),
    "label in .*a.json": lambda at, _: tar(at / "a.tar", [("a.png", PNG), ("a.json", b"{")]),
    "No such file or folder: .*2.tar": lambda at, _: packs(at, "0.tar", "1.tar") / "{0..2}.tar",
    "holds the splits test, train": lambda at, _: packs(at, "train-0.tar", "test-0.tar"),
    "both a.parquet and a.tar": lambda at, _: packs(at, "a.tar", "a.parquet"),
    "and images such as": lambda at, _: packs(at, "a.tar", "b.tar", "preview.png"),
    "not a Parquet file": lambda at, _: packs(at, "a.parquet"),
    "other columns": lambda at, _: two_tables(at),
    "row 1: no such image": lambda _, folder: pd.DataFrame({"path": [files(folder)[0], "gone.png"]}),
    "'a', 'b' holds the images": lambda *_: pd.DataFrame({"a": [PNG], "b": [PNG]}),
    "'colour', 'shape' is the label": lambda *_: pd.DataFrame({"image": [PNG], "colour": "red", "shape": "round"}),
    "row 1: is 'cat' the class 'Cat' of row 0": lambda *_: pd.DataFrame({"image": PNG, "label": ["Cat", "cat"]}),
    "item 0: the label is not one class": lambda *_: tensors([[1, 0], [0, 1]]),
    "which of its 3 values": lambda *_: tensors([0, 1], [1, 0]),
    "item 1: the label 2 is none of its 2": lambda *_: named(tensors([0, 2]), "a", "b"),
    "both called 'crane'": lambda *_: named(tensors([0, 1]), "crane", "crane"),
    "values are torch.float32": lambda _, folder: Pairs(folder, lambda file: torch.zeros(3, 8, 8)),
    "random transforms": lambda _, folder: Pairs(folder, lambda file: picture(random.getrandbits(32))),
    "item 0: division by zero": lambda _, folder: Pairs(folder, lambda file: 1 / 0),
    "its `.dataset`": lambda _, folder: torch.utils.data.DataLoader(Pairs(folder)),
    "can only be iterated": lambda _, folder: hugging_face(folder).to_iterable_dataset(),
    "the parts 'train'": lambda _, folder: hf.DatasetDict(train=hugging_face(folder)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_source_is_refused_in_one_line(cause, toy, tmp_path):
    with pytest.raises(fastuda.FastudaError, match=cause) as refusal:
        fastuda.train(**toy | {"source": BAD[cause](tmp_path, toy["source"])}, out=tmp_path / "run")
    assert "\\x0a" not in str(refusal.value)
