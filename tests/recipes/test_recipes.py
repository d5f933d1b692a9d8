import numpy as np
import pytest

from fastuda.api.sweeps.grid import benchmark_tasks
from fastuda.api.train import layered_config
from fastuda.recipes import read_benchmark
from tests.support import SHARED, needs_shared


def resolved(recipe, method, **given):
    config = layered_config(recipe, {"source": "s", "target": "t", "method": method, **given})
    return config, config.term_options()


@pytest.mark.parametrize(
    ("recipe", "method", "backbone", "rate", "weight"),
    [
        ("office31", "mcc+leco", "resnet50", 3e-3, 36 * 3 / 31),
        ("office31", "dann+leco", "resnet50", 3e-3, 36 * 3 / 31),
        ("office-home", "bnm+leco", "resnet50", 1e-2, 36 * 3 / 65),
        ("visda", "cdan+leco", "resnet101", 1e-3, 36 * 0.5 / 12),
        ("domainnet", "mcc+leco", "resnet101", 1e-2, 36 * 2 / 345),
    ],
)
def test_lecos_recipes(recipe, method, backbone, rate, weight):
    config, options = resolved(recipe, method)
    assert (config.backbone, config.optimizer.lr, config.batch_size) == (f"{backbone}.tv_in1k", rate, 36)
    base, leco = options.values()
    assert (base.start, leco.start, leco.detach, leco.weight) == (0, 0.3, False, pytest.approx(weight))


def test_the_section_follows_the_method_unless_named():
    config, options = resolved("visda", "ncl")
    assert (config.batch_size, config.label_smoothing, config.optimizer.lr, options["ncl"].start) == (
        32,
        0.1,
        1e-2,
        0.3,
    )
    assert resolved("visda", "source")[0].batch_size == 32
    assert resolved("domainnet", "source")[0].batch_size == resolved("visda:leco", "source")[0].batch_size == 36
    assert resolved("visda", "mcc", batch_size=8)[0].batch_size == 8
    frozen = resolved("office31", "mcc", freeze_backbone=True)[0]
    assert (frozen.batch_size, frozen.steps) == (32, 1500)


@pytest.mark.parametrize("recipe", ["office31", "office-home", "visda", "domainnet"])
def test_every_published_row_can_be_run(recipe):
    published = read_benchmark(recipe).published
    assert {"+".join(resolved(recipe, method)[1]) or "source" for method in published} == published.keys()


@pytest.mark.parametrize(
    ("recipe", "layout", "tasks"),
    [
        ("office31", ["amazon", "dslr", "webcam"], 6),
        ("office-home", ["Art", "Clipart", "Product", "Real World"], 12),
        ("visda", ["train", "validation"], 1),
        (
            "domainnet",
            [f"{d}_{s}.txt" for d in ("clipart", "painting", "real", "sketch") for s in ("train", "test")],
            12,
        ),
        (
            "domainnet-multi",
            [
                f"{d}_{s}.txt"
                for d in ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
                for s in ("train", "test")
            ],
            6,
        ),
    ],
)
def test_the_data_sets_own_layouts(recipe, layout, tasks, tmp_path):
    for name in layout:
        (tmp_path / name).touch()
    found = benchmark_tasks(read_benchmark(recipe), (), tmp_path, None)
    assert len(found) == tasks
    assert {path.name for task in found.values() for path in np.hstack(list(task.values()))} == set(layout)


@needs_shared
def test_office31_from_its_lists():

    data = SHARED / "office31"
    (given,) = benchmark_tasks(
        read_benchmark("office31"), ["dslr:webcam"], data, SHARED / "lists" / "office31"
    ).values()
    swap = f"/data/office/domain_adaptation_images={data}"
    task = layered_config("office31", given | {"replace_prefix": swap}).read_task()
    assert (len(task.source), len(task.target), task.classes.names[0]) == (498, 795, "back_pack")


@pytest.mark.parametrize("task", ["rest:dslr", "amazon+webcam:dslr"])
def test_a_task_with_several_sources(task, tmp_path):
    for name in ("amazon", "dslr", "webcam"):
        (tmp_path / name).mkdir()
    found = benchmark_tasks(read_benchmark("office31"), [task], tmp_path, None)
    assert found == {task: {"source": [tmp_path / "amazon", tmp_path / "webcam"], "target": tmp_path / "dslr"}}
