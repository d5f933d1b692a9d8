"""Labels as people really have them: each gives the right classes, or a message that names the cause."""

import json

import pytest

from fastuda import FastudaError
from fastuda.data.classes import Classes
from fastuda.data.readers import read_index
from tests.data.test_reader import found, read, touch

BIRDS = {"p1.jpg": "owl", "p2.png": "wren", "p3.JPG": "owl", "p.4.jpg": "wren"}
IDS = ["p1", "p2", "p3", "p.4"]


def table(header, row, ids=BIRDS):
    """`row` is given each image, its label, a fold, and whether it is an owl and a wren."""
    rows = (
        row.format(name, label, number // 2, int(label == "owl"), int(label == "wren"))
        for number, (name, label) in enumerate(zip(ids, BIRDS.values(), strict=True))
    )
    return "\n".join([header, *rows])


RECORDS = [{"file_name": name, "size": [3, 4], "label": label} for name, label in BIRDS.items()]
READABLE = {
    "a fold": table("image_id,label,kfold", "{0},{1},{2}"),
    "a box, label first": table("class;xmin;ymin;filename", "{1};1;2;{0}"),
    "spaces between columns": table("image label fold", "{0} {1} {2}"),
    "unknown headings": table("Nr,Foto,Label", "{2},{0},{1}"),
    "an unknown label heading": table("photo,species,fold,width", "{0},{1},{2},640"),
    "ids": table("id,species", "{0},{1}", IDS),
    "ids beside paths": table("id,picture,label", "{2},{0},{1}"),
    "ids without a header": table("", "{0} {1}", IDS),
    "a column a class": table("image,owl,wren", "{0},{3},{4}", IDS),
    "a column a class, and a fold": table("filename, fold, owl, wren, age", "{0}, {2}, {3}.0, {4}.0, 7"),
    "a column a class, from NumPy": table("file,owl,wren,kiwi", "{0},{3}.000e+00,{4}.000e+00,NaN"),
    "a repeated header": table("path,label", "{0},{1}\npath,label"),
    "JSON lines": "\n".join(map(json.dumps, RECORDS)) + "\n\n",
    "a JSON list": json.dumps(RECORDS, indent=2),
    "a JSON map": json.dumps(BIRDS),
    "JSON with lists of one": json.dumps([{"image": name, "labels": [label]} for name, label in BIRDS.items()]),
}
AMBIGUOUS = {
    "'species', 'color' is the label": table("path,species,color", "{0},{1},brown"),
    "line 2: is 'owl,0' one label, or several columns": table("", "{0},{1},{2}"),
    "line 2: is 'owl 0' one label": table("", "{0} {1} {2}"),
    "line 2: is '1 0' one label": table("", "{0} {3} {2}"),
    "line 2: is 'owl 4 5 60 70' one label": table("", "{0} {1} 4 5 60 70"),
    "line 2: the columns 'owl' and 'bird' are both set": table("path,owl,wren,bird", "{0},{3},{4},1"),
    "columns 'left', 'right' names the images": table("left,right,label", "{0},{0},{1}"),
    "line 1: the label .* is not one class": json.dumps({"path": "p1.jpg", "label": ["owl", "wren"]}),
    "line 2: this is not JSON": '{"path": "p1.jpg"}\n{path: 1}',
    "line 1: expected `path`": "p0.dcm owl\np1.jpg owl",
    "line 3: is '1' the class '001' of line 1": "p1.jpg 001\np2.png 002\np3.JPG 1",
    "line 3: is '1' the class '01' of line 1": "p1.jpg 01\np2.png x\np3.JPG 1",
    r"no label: .*p2\.png": "path,label\np1.jpg,owl\np2.png,NA\np3.JPG,wren",
}


@pytest.fixture
def birds(tmp_path):
    return touch(tmp_path / "birds", *BIRDS)


@pytest.mark.parametrize("form", READABLE)
def test_the_right_labels(form, birds):
    assert found(read(birds, READABLE[form]), birds) == BIRDS


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_an_ambiguous_source_is_refused_by_name(message, birds):
    with pytest.raises(FastudaError, match=message):
        Classes.of_source(read(birds, AMBIGUOUS[message]))


@pytest.mark.parametrize(
    "content", [table("path,camera", "{0},left"), table("path,fold", "{0},{2}"), *list(AMBIGUOUS.values())[:2]]
)
def test_such_a_target_is_unlabelled(content, birds):
    assert Classes(("0", "1", "owl")).match(read(birds, content)) is None


def test_names_that_end_in_numbers_are_names(birds):
    assert read(birds, table("", "{0} stage {3}")).classes == ("stage 0", "stage 1")


def test_numbers_from_numpy_are_numbers(birds):
    assert read(birds, "p1.jpg 0.000e+00\np2.png 1.200e+01").numbers == {"0": 0, "12": 12}


def test_an_id_with_two_files_is_refused(birds):
    with pytest.raises(FastudaError, match=r"line 2: is 'p1' p1\.jpg or p1\.png"):
        read(touch(birds, "p1.png"), READABLE["ids"])


@pytest.mark.parametrize("missing", ["NA", "#N/A", "NaN", "NULL", "?", "None", "unknown"])
def test_a_missing_label_is_no_class(missing, birds):
    assert read(birds, f"path,label\np1.jpg,0\np2.png,{missing}\np3.JPG,1").labels.tolist() == [0, -1, 1]


def test_a_class_may_look_like_a_missing_label(birds):
    assert read(birds, "p1.jpg None\np2.png scratch").classes == ("None", "scratch")
    assert read(touch(birds, "NA/a.jpg", "EU/a.jpg"), "NA/a.jpg NA\nEU/a.jpg EU").classes == ("EU", "NA")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/owl", "train/wren", "test"], r"splits test, train, .* Give one: .*/train$"),
        (["all/seg_train/owl", "all/seg_test/owl", "all/seg_pred"], r"Give one: .*/all/seg_train$"),
        (["Training/owl", "Validation/owl"], "splits"),
        (["001", "1", "2"], "is the folder '1' the class '001'"),
    ],
)
def test_folders_that_are_not_classes(folders, message, tmp_path):
    index = read_index(touch(tmp_path, *(f"{folder}/a.jpg" for folder in folders)))
    for use in (Classes.of_source, Classes(("owl", "1")).require):
        with pytest.raises(FastudaError, match=message):
            use(index)


def test_a_class_may_be_called_train_and_two_levels_get_a_warning(tmp_path, capsys):
    assert Classes.of_source(read_index(touch(tmp_path / "a", "train/a.jpg", "test tube/a.jpg"))).names[1] == "train"
    assert capsys.readouterr().err == ""
    Classes.of_source(read_index(touch(tmp_path / "b", *(f"{day}/{bird}/a.jpg" for day in "mt" for bird in "xy"))))
    assert "also has the folders x, y" in capsys.readouterr().err


def numbered(root, tree, numbers, corrected=None):
    """A list of five images in each folder, the last of them with the number `corrected`."""
    rows = {f"{tree}/{folder}/{n}.jpg": number for folder, number in numbers.items() for n in range(5)}
    rows |= {} if corrected is None else {list(rows)[-1]: corrected}
    touch(root, *rows)
    return "".join(f"{path} {number}\n" for path, number in rows.items())


@pytest.mark.parametrize(("in_source", "in_target"), [(0, None), (None, 1), (0, 1)])
def test_a_corrected_row_keeps_the_guard_against_two_numberings(in_source, in_target, tmp_path):
    source = numbered(tmp_path, "s", {"owl": 0, "wren": 1}, in_source)
    swapped = numbered(tmp_path, "t", {"owl": 1, "wren": 0}, in_target)
    classes = Classes.of_source(read(tmp_path, source))
    with pytest.raises(FastudaError, match="'owl' is 1 there and 0 in the source"):
        classes.match(read(tmp_path, swapped))
    with pytest.raises(FastudaError, match="mixes two numberings"):
        read(tmp_path, source + swapped + numbered(tmp_path, "stray", {"owl": 0})[:18])
    alike = numbered(tmp_path, "t", {"owl": 0, "wren": 1}, 0)
    assert classes.match(read(tmp_path, alike)).labels.tolist() == [0] * 5 + [1] * 4 + [0]


def test_a_corrected_list_meets_class_folders(tmp_path):
    listed = read(tmp_path, numbered(tmp_path, "s", {"owl": 1, "wren": 0}, 1))
    assert Classes.of_source(listed).match(read_index(tmp_path / "s")).labels.tolist() == [1] * 5 + [0] * 5
    assert Classes(("owl", "wren")).match(listed).labels.tolist() == [0] * 5 + [1] * 4 + [0]


def test_other_folder_names_are_matched_by_number(tmp_path, capsys):
    classes = Classes.of_source(read(tmp_path, numbered(tmp_path, "s", {"owl": 0, "wren": 1, "kiwi": 2})))
    truth = classes.match(read(tmp_path, numbered(tmp_path, "t", {"Zaunkoenig": 1, "Eule": 0, "Kiwi": 2})))
    assert [truth.names[label] for label in truth.labels[::5]] == ["wren", "owl", "kiwi"]
    assert "'Zaunkoenig' counts as 'wren'" in capsys.readouterr().err
    stranger = classes.match(read(tmp_path, numbered(tmp_path, "t", {"owl": 0, "tit": 1, "kiwi": 2})))
    assert stranger.names[stranger.labels[5]] == "tit"
