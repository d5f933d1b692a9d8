"""A model as one ONNX file that carries its preprocessing and class names."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fastuda.backends import require
from fastuda.data.images import stored_size
from fastuda.errors import FastudaError
from fastuda.models.file import Model
from fastuda.storage import atomic

EXPORT_VERSION = 1


class _Classifier(nn.Module):
    """From resized images as bytes to probabilities: the crop and the normalisation are part of the graph."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = model.network.cpu()
        self.gain, self.offset = model.preprocessing.gain_and_offset(torch.device("cpu"))
        size = model.preprocessing.image_size
        self.crop = slice(margin := (stored_size(size) - size) // 2, margin + size)

    def forward(self, images: Tensor) -> Tensor:
        views = images[:, self.crop, self.crop].float() * self.gain + self.offset
        p: Tensor = self.network(views.permute(0, 3, 1, 2)).p
        return p


def export_onnx(model: Model, out: Path) -> None:
    require("onnx")
    if out.suffix != ".onnx":
        raise FastudaError(f"--out must end in .onnx, not {out.name!r}.")
    size = model.preprocessing.image_size
    side = stored_size(size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from inside the exporter
        program = torch.onnx.export(
            _Classifier(model).eval(),
            (torch.zeros(2, side, side, 3, dtype=torch.uint8),),
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    inside = {"center_crop": size, "mean": model.preprocessing.mean, "std": model.preprocessing.std}
    preprocessing = {"input": "uint8 NHWC RGB", "resize": [side, side], "filter": "bilinear", "in_graph": inside}
    described = {"format_version": EXPORT_VERSION, "classes": model.classes.names, "preprocessing": preprocessing}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in described.items()})
    with atomic(out) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
