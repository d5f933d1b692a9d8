import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from fastuda.data import cache
from fastuda.data.images import Decoder, decode
from fastuda.data.reader import read_index
from fastuda.data.store import open_domain
from fastuda.errors import UnreadableImages
from tests.support import make_domain, picture


@pytest.fixture(autouse=True)
def _small_chunks(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTUDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "CHUNK_ROWS", 4)


@pytest.fixture
def folder(tmp_path):
    return make_domain(tmp_path / "images", 3, seed=0)


def opened(folder, decoder=Decoder):
    return open_domain(read_index(folder), 16, decoder(), cache=True)


def counting(fill):
    shape = {"shape": (20,), "dtype": np.int64, "batch_rows": 2}
    return cache.cached_array("Counting", owner="test", recipe="count", content="same", fill=fill, **shape)


def test_images_are_decoded_once_even_after_a_move(folder):
    first = opened(folder)
    assert all(np.array_equal(pixels, decode(path, 16)) for pixels, path in zip(first.pixels, first.paths, strict=True))
    moved = folder.rename(folder.with_name("moved"))
    assert np.array_equal(opened(moved, decoder=lambda: SimpleNamespace(name="pillow")).pixels, first.pixels)


def test_a_changed_file_replaces_the_entry(folder):
    file = folder / "red" / "0.bmp"
    picture(1).save(file)
    opened(folder)
    entries, status = len(list(cache.cache_folder().iterdir())), file.stat()
    picture(2).save(file)  # same size, and the time is put back
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    domain = opened(folder)
    assert np.array_equal(domain.pixels[domain.paths.index(str(file))], decode(str(file), 16))
    assert len(list(cache.cache_folder().iterdir())) == entries


def test_an_interrupted_build_continues():
    def dies(start, stop):
        if start == 10:
            raise KeyboardInterrupt
        return np.arange(start, stop)

    with pytest.raises(KeyboardInterrupt):
        counting(dies)
    filled = []
    assert counting(lambda start, stop: filled.append(start) or np.arange(start, stop)).tolist() == list(range(20))
    assert filled == [8, 10, 12, 14, 16, 18]


def test_two_jobs_share_one_build():
    both_at_work, filled = threading.Barrier(2, timeout=20), []

    def fill(start, stop):
        if threading.get_ident() not in {worker for worker, _ in filled}:
            both_at_work.wait()
        filled.append((threading.get_ident(), start))
        return np.arange(start, stop)

    with ThreadPoolExecutor(2) as pool:
        assert [array.tolist() for array in pool.map(counting, [fill, fill])] == [list(range(20))] * 2
    assert sorted(start for _, start in filled) == list(range(0, 20, 2))


def test_without_room_the_images_are_streamed(folder, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    assert opened(folder).pixels is None
    assert "streamed" in capsys.readouterr().err


def test_an_unusable_cache_folder_names_the_way_out(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(OSError, match="FASTUDA_CACHE moves the cache"):
        counting(np.arange)


def test_a_truncated_entry_is_rebuilt():
    counting(np.arange)
    os.truncate(next(cache.cache_folder().glob("*/data")), 8)
    assert counting(np.arange).tolist() == list(range(20))


@pytest.mark.parametrize("keep", [True, False])
def test_every_unreadable_image_is_named_every_time(folder, keep):
    (folder / "red" / "empty.jpg").touch()
    (folder / "blue" / "text.png").write_text("not an image")
    for _ in range(2):
        with pytest.raises(UnreadableImages) as raised:
            open_domain(read_index(folder), 16, Decoder(), keep)
        assert sorted(map(os.path.basename, raised.value.reasons)) == ["empty.jpg", "text.png"]
