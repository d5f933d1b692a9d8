import pytest
import timm
import torch
from safetensors.torch import save_file

from fastuda.models.backbone import feature_width, make_backbone
from fastuda.runtime.errors import FastudaError
from fastuda.training.optimizer import OptimizerConfig, resolve_optimizer


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_weights_load_from_a_file_with_its_classifier(suffix, tmp_path):
    state = {name: tensor.half() for name, tensor in timm.create_model("test_resnet").state_dict().items()}
    (torch.save if suffix == ".pth" else save_file)(state, tmp_path / f"w{suffix}")
    backbone, preprocessing = make_backbone("test_resnet", 32, pretrained=True, weights=tmp_path / f"w{suffix}")
    assert all(torch.equal(tensor.half(), state[name]) for name, tensor in backbone.state_dict().items())
    assert preprocessing.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("saved", ["resnet34", "resnet10t", None])
def test_other_weights_are_refused(saved, tmp_path):
    file = tmp_path / "w.pth"
    torch.save(timm.create_model(saved).state_dict(), file) if saved else file.write_text("hello")
    with pytest.raises(FastudaError, match=r"w\.pth (does not fit|is not)"):
        make_backbone("resnet18", 32, weights=file)


def test_a_vit_takes_another_size_and_gets_adamw(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "w.pth")
    vit, _ = make_backbone("test_vit", 48, weights=tmp_path / "w.pth")
    assert feature_width(vit, 48) == 64
    assert resolve_optimizer(OptimizerConfig(), vit, frozen=False).model_dump().items() >= {
        ("name", "adamw"),
        ("lr", 1e-3),
    }
    assert resolve_optimizer(OptimizerConfig(lr=0.01), vit, frozen=False).lr == 0.01
    assert resolve_optimizer(OptimizerConfig(), vit, frozen=True).name == "sgd"
