import csv
import os
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastuda.data.classes import Classes
from fastuda.data.readers import read_index
from fastuda.runtime.errors import FastudaError
from tests.support import SHARED, needs_shared

CLEAN = {"cat/a.jpg": "cat", "cat/b c, é.PNG": "cat", "hot dog/d.jpeg": "hot dog"}
A, B, D = CLEAN


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def found(index, root):
    names = [index.classes[label] if label >= 0 else None for label in index.labels]
    return {os.path.relpath(path, root): name for path, name in zip(index.paths, names, strict=True)}


def read(root, content, /, **options):
    (root / "list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_index(root / "list.txt", **options)


@pytest.fixture
def root(tmp_path):
    return touch(tmp_path / "data", *CLEAN)


PLAIN = f"{A} cat\n{B} cat\n{D} hot dog\n"
TABLE = f'path,label\n{A},cat\n"{B}",cat\n{D},hot dog\n'
FORMS = {
    "names": PLAIN,
    "numbers": f"{A} 7\n{B} 7\n{D} 0",
    "numbers from a spreadsheet": f"{A}\t7.0\n{B}\t07\n{D}\t0.0",
    "byte order mark": "\ufeff" + TABLE,
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16": TABLE.encode("utf-16"),
    "Windows-1252": TABLE.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", PLAIN),
    "blank rows": "\n" + TABLE.replace("\n", "\n\n,\n"),
    "trailing spaces": PLAIN.replace("\n", " \t\n"),
    "spaces in a table": TABLE.replace("\n", "  \n").replace(",cat", ", cat"),
    "comments": "# made by hand\n" + PLAIN + "# end",
    "semicolons": f"path;label\n{A};cat\n{B};cat\n{D};hot dog",
    "tabs": f"path\tlabel\n{A}\tcat\n{B}\tcat\n{D}\thot dog",
    "title row": "Photos, March\n\n" + TABLE,
    "title row over a list": "Photos of March\n" + PLAIN,
    "other order and case": f'Class,File Name\ncat,{A}\ncat,"{B}"\nhot dog,{D}',
    "index column": f',path,label\n0,{A},cat\n1,"{B}",cat\n2,{D},hot dog',
    "a note of two lines": f'path,label,note\n{A},cat,"one\ntwo"\n"{B}",cat,\n{D},hot dog,',
    "no header": TABLE.partition("\n")[2],
    "backslashes": PLAIN.replace("/", "\\"),
    "dot slash": f"./{A} cat\n./{B} cat\n./{D} hot dog",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_list_as_people_save_it(form, root):
    assert found(read(root, FORMS[form]), root) == CLEAN


@pytest.mark.parametrize(
    "content", ["{}", "path\n{}", "path,label\n" + f'{A},\n"{B}",\n{D},', f"{A} -1\n{B} -1\n{D} -1"]
)
def test_paths_alone(content, root):
    assert found(read(root, content.format("\n".join(CLEAN))), root) == dict.fromkeys(CLEAN)


@given(st.text(st.characters(min_codepoint=0x4E00, max_codepoint=0x9FA5), min_size=1, max_size=4))
@example("丹裤咯惧")
def test_utf_8_is_never_taken_for_another_encoding(name):
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"images/bike/frame_000{number}.jpg" for number in range(6)]
        table = "path,label\n" + "".join(f"{path},{name}\n" for path in paths)
        assert read(touch(Path(folder), *paths), table).classes == (name,)


def test_absolute_rooted_and_foreign_paths(root, tmp_path):
    def listed(prefix):
        return "".join(f"{prefix}{path} {label}\n" for path, label in CLEAN.items())

    assert found(read(tmp_path, listed(f"{root}/")), root) == CLEAN
    assert found(read(tmp_path, listed(""), root=root), root) == CLEAN
    assert found(read(tmp_path, listed("/far/away/"), replace_prefix=[f"/far/away={root}"]), root) == CLEAN
    assert found(read(tmp_path, listed("D:\\set\\"), replace_prefix=[f"D:\\set={root}"]), root) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + "cat/gone.jpg cat", r"list\.txt, line 4: no such image"),
        (PLAIN + "three images", r"line 4: expected `path`"),
        (PLAIN + f"{A} hot dog", "line 4: .* another label on line 1"),
        (f"{A} cat\n{B} Cat", "line 2: is 'Cat' the class 'cat' of line 1"),
        (f"path,label\n{A},cat\n{B},cat", "line 3: more cells than headings"),
        (f"path,label,class\n{A},cat,dog", "line 1: the columns 'label' and 'class'"),
        (f'path,label\n{A},"cat\n{D},dog', "line 2: a quote opens here"),
        (f'path,label,note\n{A},cat,"5 cm\n{D},dog,', "line 2: a quote opens here"),
        (f"{A} cat\n{B} cat.", "line 2: is 'cat.' the class 'cat'"),
        ("path,label\n,cat", "line 2: the path is empty"),
        ("", "No images"),
        (b"PK\3\4\0\0\x81\x8d" * 9, "not a text file"),
    ],
)
def test_an_ambiguous_list_is_refused_with_its_line(content, message, root):
    with pytest.raises(FastudaError, match=message):
        read(root, content)


NAMES = st.text("abcé 1,;'\"&-_", min_size=1, max_size=8).map(lambda text: f"x{text}x")


@given(st.dictionaries(NAMES, st.sampled_from(["a b", "c,d", 'e"f"g', "=g", "ü"]), min_size=1, max_size=6), st.data())
def test_any_table_written_by_csv_reads_back(samples, data):
    expected = {f"{name}.jpg": label for name, label in samples.items()}
    columns = data.draw(st.permutations(["path", "label", "id"]))
    style = {
        "delimiter": data.draw(st.sampled_from(",;\t")),
        "quoting": data.draw(st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
    }
    with tempfile.TemporaryDirectory() as folder:
        root = touch(Path(folder), *expected)
        with (root / "t.csv").open(
            "w", newline="", encoding=data.draw(st.sampled_from(["utf-8", "utf-8-sig"]))
        ) as file:
            writer = csv.DictWriter(file, columns, **style)
            writer.writeheader()
            writer.writerows({"path": path, "label": label, "id": 3} for path, label in expected.items())
        assert found(read_index(root / "t.csv"), root) == expected


@given(st.lists(st.sampled_from([A, B, "path", "label", ",", ";", '"', " ", "\n", "\n", "1", "\t", "#"])))
def test_any_text_gives_real_files_or_a_clear_error(pieces):
    with tempfile.TemporaryDirectory() as folder:
        root = touch(Path(folder), *CLEAN)
        try:
            assert found(read(root, "".join(pieces)), root).keys() <= CLEAN.keys()
        except FastudaError as error:
            assert "list.txt" in str(error)


def test_folders_with_clutter_links_and_a_wrapper(root, tmp_path, capsys):
    touch(root, ".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "__MACOSX/cat/a.jpg", ".cache/x.jpg", "cat/notes.txt")
    (root / "cat" / "loop").symlink_to(root)
    (root / "linked").symlink_to(touch(tmp_path / "elsewhere", "deep/e.jpg"))
    assert found(read_index(root), root) == CLEAN | {"linked/deep/e.jpg": "linked"}
    assert "notes.txt" in capsys.readouterr().err
    wrapped = touch(tmp_path / "amazon" / "images", *CLEAN)
    assert found(read_index(wrapped.parent), wrapped) == CLEAN


@pytest.mark.parametrize("files", [["a.jpg", "b.jpg"], ["day/a.jpg"], ["a.jpg", "x/b.jpg"], ["x/1/a.jpg", "y/2/b.jpg"]])
def test_flat_and_nested_piles_are_unlabelled(files, tmp_path):
    assert Classes(("cat", "dog")).match(read_index(touch(tmp_path, *files))) is None


def test_classes_match_by_name(tmp_path, capsys):
    classes = Classes(("ant", "hot_dog", "zebra"))
    truth = classes.match(read_index(touch(tmp_path / "t", "Hot Dog/a.jpg", "yak/a.jpg", "zebra/a.jpg")))
    assert truth.labels.tolist() == [1, 3, 2]
    assert truth.names == (*classes.names, "yak")
    assert "yak" in capsys.readouterr().err
    with pytest.raises(FastudaError, match="no class in common"):
        classes.match(read_index(touch(tmp_path / "u", "cat/a.jpg", "dog/a.jpg")))


def test_bare_numbers_follow_the_sources_numbering(root):
    classes = Classes.of_source(read(root, f"{A} 7\n{D} 0"))
    touch(root, "pile/x.jpg", "pile/y.jpg")
    assert classes.match(read(root, "pile/x.jpg 0\npile/y.jpg 7")).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [(["a.jpg"], "no labels"), (["cat/a.jpg"], "1 class"), (["cat/a.jpg", "dog/a.jpg", "stray.jpg"], r"stray\.jpg")],
)
def test_an_unfit_source(files, message, tmp_path):
    with pytest.raises(FastudaError, match=message):
        Classes.of_source(read_index(touch(tmp_path, *files)))


def test_limits(root, monkeypatch):
    monkeypatch.setattr("fastuda.data.classes.MAX_CLASSES", 1)
    with pytest.raises(FastudaError, match="2 class"):
        Classes.of_source(read_index(root))
    monkeypatch.setattr("fastuda.data.index.MAX_IMAGES", 1)
    for attempt in (lambda: read_index(root), lambda: read(root, PLAIN)):
        with pytest.raises(FastudaError, match="more than 1 images"):
            attempt()


def test_two_numberings_never_reach_training(tmp_path, capsys):
    touch(tmp_path, "s/cat/a.jpg", "s/dog/a.jpg", "t/cat/a.jpg", "t/dog/a.jpg")
    first, second = "s/cat/a.jpg 0\ns/dog/a.jpg 1\n", "t/cat/a.jpg 1\nt/dog/a.jpg 0\n"
    classes = Classes.of_source(read(tmp_path, first))
    assert classes.match(read(tmp_path, second)).labels.tolist() == [0, 1]
    assert "disagree in their numbering" in capsys.readouterr().err
    with pytest.raises(FastudaError, match=r"line 3: .* mixes two numberings"):
        read(tmp_path, first + second)


@needs_shared
@pytest.mark.parametrize(
    ("source", "target", "classes"),
    [
        ("office-home-drill-first/Art.txt", "office-home-alphabetical/RealWorld_list.txt", 65),
        ("domainnet/clipart_test.txt", "domainnet/painting_test.txt", 345),
        ("office31/amazon_list.txt", "office31/webcam_list.txt", 31),
    ],
)
def test_the_benchmarks_lists(source, target, classes, monkeypatch):
    monkeypatch.setattr("os.path.isfile", lambda path: True)
    known, index = Classes.of_source(read_index(SHARED / "lists" / source)), read_index(SHARED / "lists" / target)
    assert len(known.names) == classes
    assert [known.names[label] for label in known.match(index).labels] == [path.split("/")[-2] for path in index.paths]
