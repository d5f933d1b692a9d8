"""`model.safetensors`: the weights, and all that is needed to use them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fastuda.data.classes import Classes
from fastuda.data.ranges import Range
from fastuda.models.backbone import copy_of, make_backbone
from fastuda.models.fitted_heads import head_for
from fastuda.models.network import Network
from fastuda.models.preprocessing import Preprocessing
from fastuda.runs.files import MODEL_VERSION
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import read_tensors, write_tensors


@dataclass(frozen=True)
class Model:
    """`ranges` has the target's and then the source's, for a domain of deep images. Version 1 has None: full scale."""

    network: Network
    backbone_name: str
    preprocessing: Preprocessing
    classes: Classes
    ranges: dict[str, Range] | None
    classifier_layer: str | None = None  # where the user's own module had its classifier

    def save(self, path: Path) -> None:
        header: dict[str, Any] = {"backbone": self.backbone_name, "preprocessing": asdict(self.preprocessing)}
        header |= {"classes": list(self.classes.names), "class_numbers": self.classes.numbers}
        header |= {"class_folders": self.classes.folders, "pixel_ranges": self.ranges}
        header |= {"classifier_layer": self.classifier_layer}
        # Cloned, since safetensors refuses the tied weights that a user's backbone may have.
        tensors = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        write_tensors(path, tensors, MODEL_VERSION, header)

    @classmethod
    def load(cls, path: Path, module: nn.Module | None = None) -> "Model":
        tensors, header = read_tensors(path, MODEL_VERSION)
        stored = header["preprocessing"]
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        preprocessing = Preprocessing(**fields)
        backbone, _ = make_backbone(
            header["backbone"], preprocessing.image_size, module=None if module is None else copy_of(module)
        )
        if (layer := header.get("classifier_layer")) and layer in dict(backbone.named_modules()):
            backbone.set_submodule(layer, nn.Identity())
        network = Network(backbone, head_for(tensors, len(header["classes"])))
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise FastudaError(f"The weights in {path} do not fit this backbone.") from error
        classes = Classes(tuple(header["classes"]), header["class_numbers"], header.get("class_folders", {}))
        pairs = header.get("pixel_ranges")
        ranges = None if pairs is None else {domain: Range(*pair) for domain, pair in pairs.items()}
        return cls(network.eval(), header["backbone"], preprocessing, classes, ranges, layer)
