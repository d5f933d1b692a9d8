import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastuda
from fastuda.data import cache
from fastuda.data.cache_space import cache_folder
from fastuda.data.files import read_files
from fastuda.data.images import Decoder, decode
from fastuda.data.readers import read_index
from fastuda.data.store import open_domain
from fastuda.runtime.errors import UnreadableImages
from tests.support import cli, make_domain, picture


@pytest.fixture(autouse=True)
def _small_chunks(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTUDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "CHUNK_ROWS", 4)


@pytest.fixture
def folder(tmp_path):
    return make_domain(tmp_path / "images", 3, seed=0)


class Counting(Decoder):
    def __init__(self):
        self.decoded = []

    def __call__(self, paths, *arguments):
        self.decoded += map(os.path.basename, paths)
        return super().__call__(paths, *arguments)


def opened(folder, keep=True):
    """The domain, having checked its pixels, and the files that were decoded for it."""
    domain = open_domain(read_files(read_index(folder)), None, 16, decoder := Counting(), keep)
    if domain.pixels:
        assert np.array_equal(domain.pixels.gather(), [decode(path, 16) for path in domain.paths])
    return domain, decoder.decoded


def squares(keys, fill=None, recipe="square", width=1):
    """Each key's square, and the keys that had to be computed."""
    keys, computed = np.array(keys, np.uint64), []

    def square(rows):
        if fill:
            fill(rows)
        computed.extend(keys[rows].tolist())
        return np.tile(keys[rows, None] ** 2, width)

    shape = {"shape": (width,), "dtype": np.int64, "batch_rows": 2}
    rows = cache.cached_rows("Squaring", recipe=recipe, keys=keys, fill=square, **shape)
    assert rows.gather()[:, -1].tolist() == (keys**2).tolist()
    return computed


def test_images_are_decoded_once_even_after_a_move(folder):
    assert len(opened(folder)[1]) == 9
    assert opened(folder.rename(folder.with_name("moved")))[1] == []


def test_only_a_changed_or_new_image_is_decoded(folder):
    file = folder / "red" / "0.bmp"
    picture(1).save(file)
    opened(folder)
    status = file.stat()
    picture(2).save(file)  # same size, and the time is put back
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    picture(3).save(folder / "blue" / "new.png")
    (folder / "green" / "1.png").unlink()
    assert sorted(opened(folder)[1]) == ["0.bmp", "new.png"]


def test_any_history_of_data_sets_computes_each_row_once():
    recipes = iter(range(10**6))

    @given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=12), max_size=6))
    def holds(history):
        recipe = str(next(recipes))
        computed = [key for keys in history for key in squares(keys, recipe=recipe)]
        assert sorted(computed) == sorted({key for keys in history for key in keys})

    holds()


def test_many_small_updates_keep_few_files_open(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    for count in range(10, 20):
        squares(range(count))
    keys = np.arange(19, dtype=np.uint64)
    assert len(cache.cached_rows("", recipe="square", keys=keys, shape=(1,), dtype=np.int64, fill=None).arrays) <= 3


def test_an_interrupted_build_continues():
    def dies(rows):
        if 10 in rows:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        squares(range(20), dies)
    assert squares(range(20)) == list(range(10, 20))


def test_two_jobs_share_one_build():
    both_at_work, workers = threading.Barrier(2, timeout=20), set()

    def meet(rows):
        if threading.get_ident() not in workers:
            workers.add(threading.get_ident())
            both_at_work.wait()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: squares(range(20), meet), range(2))
    assert sorted(first + second) == list(range(20))


@pytest.mark.parametrize("name", ["rows", "sums", "keys"])
@pytest.mark.parametrize("damage", ["one bit", "zeroed", "two rows swapped", "cut short", "gone"])
def test_damage_is_mended(name, damage):
    squares(range(1, 21))
    (file,) = cache_folder().glob(f"*/{name}")
    old = file.read_bytes()
    damaged = {"one bit": old[:40] + bytes([old[40] ^ 1]) + old[41:], "zeroed": bytes(len(old)), "cut short": old[:8]}
    damaged["two rows swapped"] = old[8:16] + old[:8] + old[16:]
    file.unlink() if damage == "gone" else file.write_bytes(damaged[damage])
    computed = squares(range(1, 21))
    assert computed == [6] or damage != "one bit" or name == "keys"
    assert squares(range(1, 21)) == []


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setenv("FASTUDA_CACHE_LIMIT", "25 kB")
    for recipe in ("first", "second", "first", "third"):  # each takes 9.6 kB
        squares(range(100), recipe=recipe, width=10)
    assert 19_000 < fastuda.cache().bytes <= 25_000
    assert [len(squares(range(100), recipe=recipe, width=10)) for recipe in ("third", "first", "second")] == [0, 0, 100]


def test_what_a_run_is_using_stays_and_what_has_no_room_is_still_computed(folder, monkeypatch):
    monkeypatch.setenv("FASTUDA_CACHE_LIMIT", "10kB")
    domain, _ = opened(folder)
    assert [len(squares(range(100), width=10)) for _ in range(2)] == [100, 100]
    assert domain.pixels
    assert opened(folder)[1] == []


def test_the_command_clears_every_version_and_nothing_else(folder, tmp_path):
    opened(folder)
    old, own = tmp_path / "cache" / "v1" / "-".join(["a" * 24] * 3), tmp_path / "cache" / "v1" / "my-notes"
    for each in (old, own):
        each.mkdir(parents=True)
        (each / "data").write_bytes(bytes(10**6))
    assert cli("cache").out.splitlines()[1:] == ["Size:   1.0 MB", "Limit:  100.0 GB (set by FASTUDA_CACHE_LIMIT)"]
    assert "0 bytes" in cli("cache", "--clear").out
    assert (old.exists(), (own / "data").exists(), len(opened(folder)[1])) == (False, True, 9)


def test_without_room_the_images_are_streamed(folder, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    assert opened(folder)[0].pixels is None
    assert "streamed" in capsys.readouterr().err


def test_an_unusable_cache_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTUDA_CACHE_LIMIT", "plenty")
    assert "a size such as 50GB" in cli("cache").err
    monkeypatch.setenv("FASTUDA_CACHE", str(tmp_path / "file"))
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="FASTUDA_CACHE moves the cache"):
        squares([1])


@pytest.mark.parametrize("keep", [True, False])
def test_every_unreadable_image_is_named_every_time(folder, keep):
    (folder / "red" / "empty.jpg").touch()
    (folder / "blue" / "text.png").write_text("not an image")
    for _ in range(2):
        with pytest.raises(UnreadableImages) as raised:
            opened(folder, keep)
        assert sorted(map(os.path.basename, raised.value.reasons)) == ["empty.jpg", "text.png"]
