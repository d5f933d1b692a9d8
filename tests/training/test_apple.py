"""The plain path keeps to what Apple's MPS has, by PyTorch's own table of kernels."""

from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.training.test_step import ALL, FAST


class Apple(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        assert torch.float64 not in [each.dtype for each in tree_leaves(result) if torch.is_tensor(each)], operator
        assert "found_inf" not in (kwargs or {}), "MPS's fused optimizers refuse it"
        if operator.namespace == "aten":
            self.operators.add(operator.__name__.removesuffix(".default"))
        return result


class PretendDevice(str):
    """A CPU that says it is MPS."""

    type = "mps"


@pytest.fixture(scope="module")
def has_kernel():
    table = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native" / "native_functions.yaml"
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def check(name):
        entry = entries[name]
        if any("MPS" in key.split(", ") or "Composite" in key for key in entry.get("dispatch", ())):
            return True
        return check(entry["structured_delegate"]) if "structured_delegate" in entry else "dispatch" not in entry

    return check


@pytest.mark.parametrize("method", [ALL, "dann+dan+entmin", "can"], ids=["most", "rest", "can"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_every_operator_of_a_step_has_a_kernel(make_rig, has_kernel, monkeypatch, method, optimizer):
    resnet = {"backbone": "resnet18", "pretrained": False, "optimizer.name": optimizer}
    rig = make_rig(method, **resnet, **FAST)
    inputs, bad = rig.load(0), rig.load(1)
    rig.step.trained.train()
    with monkeypatch.context() as patch, Apple() as apple:
        patch.setattr(rig.step.team, "device", PretendDevice("cpu"))
        rig.step(rig.stage, inputs)
        stepped = rig.job.model.network.head.bottleneck.weight.clone()
        rig.step(rig.stage, bad | {"views": bad["views"] * torch.nan})
    assert torch.equal(rig.job.model.network.head.bottleneck.weight, stepped)
    assert any(name.startswith("_fused_") for name in apple.operators)
    assert [name for name in apple.operators if not has_kernel(name)] == []
