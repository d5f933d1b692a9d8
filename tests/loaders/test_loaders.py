"""Every loader against the same reference pixels: the torch loader's."""

from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from fastuda.data.files import read_files
from fastuda.data.readers import read_index
from fastuda.kernels.augment_codes import GREY, Op
from fastuda.loaders.choose import make_loader, open_store
from fastuda.loaders.plan import AugmentConfig, center_plan, operation_arguments
from fastuda.loaders.streams import Planner
from fastuda.methods.streams import Views, datasets
from fastuda.models.preprocessing import Preprocessing
from fastuda.runtime.errors import UnreadableImages
from fastuda.runtime.libraries import installed
from tests.support import needs_dali, picture

SIZE, BATCH, CPU = 28, 4, torch.device("cpu")
RAW = Preprocessing(SIZE, (0, 0, 0), (1 / 255,) * 3)  # leaves the levels as they are
# The largest difference allowed, in levels of 255. Every other operation must match exactly.
ROUNDED = dict.fromkeys([Op.AUTOCONTRAST, Op.EQUALIZE, Op.BRIGHTNESS, Op.COLOR, Op.CONTRAST, Op.SHARPNESS], 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(3):
        picture(number, (90 + 7 * number, 70)).save(folder / f"{number}.jpg", quality=92)
    Image.new("RGB", (50, 50), (90, 0, 255)).save(folder / "flat.png")
    return folder


@pytest.fixture(scope="module")
def store(folder):
    return open_store([(read_files(read_index(folder)), None)], SIZE, "pillow", CPU, cache=True)


@pytest.fixture(params=[pytest.param("dali", marks=needs_dali), "triton"])
def name(request, device):
    if request.param == "triton":
        pytest.importorskip("triton")
        if device.type == "cpu" and torch.cuda.is_available():
            pytest.skip("the interpreter is off where there is a GPU")
    return request.param


def views(name, store, plan, device=CPU, preprocessing=RAW, dtype=torch.float32):
    return make_loader(name, store, preprocessing, device).views(plan, dtype).cpu()


def drawn(store, step=0, batch=BATCH, kinds=Views.STRONG_TARGET):
    planner = Planner(datasets(store.rows(0), store.rows(0)), batch, SIZE, AugmentConfig(cutout=6), 0)
    return planner.over(kinds.streams)(step).plan


def with_operation(plan, op):
    """`op` in alternate slots, at low and high levels and both signs."""
    ops, levels, signs = (
        op * np.array([[1, 0], [0, 1]] * 2),
        np.array([[1], [9], [4], [7]]),
        np.array([[1], [1], [-1], [-1]]),
    )
    amounts, warps = operation_arguments(ops, levels, signs, SIZE)
    return plan._replace(ops=ops, amounts=amounts, warps=warps)


@pytest.mark.parametrize("op", Op, ids=[op.name for op in Op])
def test_each_operation(op, name, store, device):
    plan = with_operation(drawn(store, int(op)), op)
    expected = views("torch", store, plan)
    assert torch.equal(expected, views("torch", store, with_operation(plan, Op.IDENTITY))) == (op == Op.IDENTITY)
    difference = (views(name, store, plan, device) - expected).abs()
    if name == "dali" and op == Op.SHARPNESS:
        difference = difference[..., 1:-1, 1:-1]  # Pillow leaves the outermost pixels alone, and DALI smooths them
    assert difference.max() <= ROUNDED.get(op, 0) + 1e-3


def test_chained_operations(name, store, device):
    plan = drawn(store, batch=24)
    assert (plan.ops > 0).all(1).any()
    difference = (views(name, store, plan, device) - views("torch", store, plan)).abs()
    assert difference.mean() < 0.2


@pytest.mark.parametrize("kinds", [Views.SOURCE, Views.STRONG_TARGET])
def test_views_are_normalised_and_channels_last(name, store, device, kinds):
    plan, usual = with_operation(drawn(store), Op.ROTATE), Preprocessing(SIZE)
    plan = plan if kinds == Views.STRONG_TARGET else drawn(store, kinds=kinds)
    result = views(name, store, plan, device, usual, torch.bfloat16)
    assert result.dtype == torch.bfloat16
    assert result.is_contiguous(memory_format=torch.channels_last)
    mean, std = (torch.tensor(each)[:, None, None] for each in (usual.mean, usual.std))
    torch.testing.assert_close(result.float(), (views("torch", store, plan) / 255 - mean) / std, atol=0.02, rtol=0)


def test_streaming_from_the_files(name, store, folder, device):
    streamed = open_store(
        [(read_files(read_index(folder)), None)], SIZE, "dali" if installed("dali") else "pillow", device, cache=False
    )
    assert not streamed.cached
    plan = with_operation(drawn(store), Op.SHEAR_Y)
    difference = (views(name, streamed, plan, device) - views("torch", store, plan)).abs()
    assert difference.mean() < (0.5 if device.type == "cpu" else 1.5)  # nvJPEG rounds differently from libjpeg


def test_the_reference_crops_flips_and_cuts_out(store):
    plan = with_operation(drawn(store), Op.IDENTITY)
    result = views("torch", store, plan).permute(0, 2, 3, 1).round().numpy()
    assert set(plan.crops[:, 2]) == {0, 1}
    for number, (path, (left, top, flip)) in enumerate(
        zip(store.paths(plan.rows[plan.owners]), plan.crops.tolist(), strict=True)
    ):
        image = Image.open(path).resize((32, 32), Image.Resampling.BILINEAR).crop((left, top, left + SIZE, top + SIZE))
        image = ImageOps.mirror(image) if flip else image
        if number >= 2 * BATCH:
            image.paste((GREY,) * 3, tuple(plan.cutouts[number - 2 * BATCH].tolist()))
        assert np.array_equal(result[number], image)


def test_equalize_is_pillows_on_a_large_image():
    from fastuda.loaders.torch_loader import _equalize

    image = picture(0, (600, 600))
    assert np.abs(np.asarray(_equalize(image), int) - np.asarray(ImageOps.equalize(image))).max() <= 1


@pytest.mark.parametrize("loader", ["torch", pytest.param("dali", marks=needs_dali)])
@pytest.mark.parametrize("fault", ["vanished", "cut short", "garbage"])
def test_an_image_that_goes_bad_is_named(loader, fault, tmp_path):
    for number in range(3):
        picture(number, (200, 200)).save(tmp_path / f"{number}.jpg")
    streamed = open_store(
        [(read_files(read_index(tmp_path)), None)], SIZE, "dali" if loader == "dali" else "pillow", CPU, cache=False
    )
    bad = tmp_path / "1.jpg"
    content = bad.read_bytes()
    bad.unlink()
    if fault != "vanished":
        bad.write_bytes(content[: len(content) // 2] if fault == "cut short" else b"text")
    with pytest.raises(UnreadableImages, match=r"1\.jpg"):
        views(loader, streamed, center_plan(streamed.rows(0), SIZE))


@needs_dali
def test_dalis_gpu_graphs_serialise_and_stay_under_80_operators():
    from fastuda.loaders.dali_graph import decode_graph, views_graph

    shared = {"device": "gpu", "batch_size": 32, "num_threads": 1, "device_id": None}
    graphs = [views_graph(source=lambda: None, size=224, **shared), decode_graph(size=256, **shared)]
    assert all(graph.serialize() for graph in graphs)
    assert 50 < sum(len(graph._ops) for graph in graphs) < 80
    assert {output.device for graph in graphs for output in graph._graph_outputs} == {"gpu"}


@needs_dali
def test_dalis_deep_queue_keeps_batches_in_order_with_two_feeds_each(store, device, monkeypatch):
    from nvidia.dali import Pipeline

    monkeypatch.setattr("fastuda.loaders.dali_loader.CPU_QUEUE", 4)
    monkeypatch.setattr(torch, "from_dlpack", None)
    feed, feeds = Pipeline._feed_input, []
    monkeypatch.setattr(Pipeline, "_feed_input", lambda *args, **kwargs: feeds.append(feed(*args, **kwargs)))
    loader = make_loader("dali", store, RAW, device)
    plans = [with_operation(drawn(store, step), Op.ROTATE) for step in range(9)]

    def load(step):
        return loader.load(plans[step]) | {"step": torch.tensor(step)}

    with closing(loader.ahead(load, range(9))) as abandoned:
        next(abandoned)
        assert len(feeds) == 2 * 4
    for steps in (range(9), range(3, 5), range(0)):  # longer than the queue, shorter, and empty
        batches = list(loader.ahead(load, steps))
        assert [int(batch["step"]) for batch in batches] == list(steps)
        for step, batch in zip(steps, batches, strict=True):
            torch.testing.assert_close(loader.render(batch, torch.float32).cpu(), views("torch", store, plans[step]))
    assert len(feeds) == 2 * (4 + 9 + 2)


@needs_dali
def test_dali_decodes_a_bounded_number_of_pixels_at_once(folder, device, monkeypatch):
    from fastuda.loaders import dali_decoder

    decoder, paths = dali_decoder.DaliDecoder(device), read_index(folder).paths * 2
    whole, run, portions = decoder(paths, 32), decoder._run, []
    monkeypatch.setattr(dali_decoder, "PIXELS_AT_ONCE", 14_000)  # the images have 6,300, 6,790, 7,280 and 2,500
    monkeypatch.setattr(decoder, "_run", lambda files, side: portions.append(len(files)) or run(files, side))
    assert np.array_equal(decoder(paths, 32), whole)
    assert portions == [2, 2, 2, 2]


@pytest.mark.parametrize("size", [(14, 35), (42, 21)], ids=str)
def test_views_that_are_not_square_and_turned_over(name, folder, device, size):
    store = open_store([(read_files(read_index(folder)), None)], size, "pillow", CPU, cache=True)
    augment = AugmentConfig(vertical_flip=True, cutout=6, operations="rotate, shear_x,translate_y,solarize")
    plan = Planner(datasets(store.rows(0), store.rows(0)), 12, size, augment, 0).over(Views(3).streams)(0).plan
    assert set(plan.ops.ravel()) == {Op.IDENTITY, Op.ROTATE, Op.SHEAR_X, Op.TRANSLATE_Y, Op.SOLARIZE}
    assert set(plan.crops[: plan.weak, 2]) == {0, 1, 2, 3}
    raw, (height, width) = Preprocessing(size, RAW.mean, RAW.std), size
    expected = views("torch", store, plan, preprocessing=raw)
    torch.testing.assert_close(views(name, store, plan, device, raw), expected, atol=1e-3, rtol=0)
    paths = store.paths(plan.rows[plan.owners[: plan.weak]])
    for view, path, (left, top, flip) in zip(expected, paths, plan.crops.tolist(), strict=False):
        image = Image.open(path).resize((width * 8 // 7, height * 8 // 7), Image.Resampling.BILINEAR)
        image = image.crop((left, top, left + width, top + height))
        image = ImageOps.mirror(image) if flip in (1, 3) else image
        assert np.array_equal(view.permute(1, 2, 0).round(), ImageOps.flip(image) if flip > 1 else image)


def test_a_turn_keeps_the_centre_of_a_view_that_is_not_square():
    _, (warp,) = operation_arguments(np.array([Op.ROTATE]), np.array([9]), np.array([1]), (20, 60))
    assert warp.reshape(2, 3) @ [30, 10, 1] == pytest.approx([30, 10], abs=1e-3)
