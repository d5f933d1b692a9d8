"""A model as one ONNX file that carries its preprocessing and class names."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastuda.models.network import Network
from fastuda.models.preprocessing import Preprocessing, margins, sides, stored_size
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.libraries import require
from fastuda.runtime.outputs import Output

BYTES_VERSION = 1
DEEP_VERSION = 2  # takes floats


class _Classifier(nn.Module):
    """From resized images to probabilities: the range, the crop and the normalisation are part of the graph."""

    def __init__(self, network: Network, preprocessing: Preprocessing, pixel_range: Sequence[float] | None) -> None:
        super().__init__()
        self.network = network.cpu()
        self.gain, self.offset = preprocessing.gain_and_offset(torch.device("cpu"))
        self.range = pixel_range
        size = preprocessing.image_size
        self.crop = [
            slice(margin // 2, margin // 2 + side) for margin, side in zip(margins(size), sides(size), strict=True)
        ]

    def forward(self, images: Tensor) -> Tensor:
        levels = images[:, *self.crop].float()
        if self.range:
            low, high = self.range
            levels = ((torch.where(levels.isnan(), low, levels).clamp(low, high) - low) * (255 / (high - low))).round()
        views = levels * self.gain + self.offset
        p: Tensor = self.network(views.permute(0, 3, 1, 2)).p
        return p


def _is_export(file: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        keys = {entry.key for entry in onnx.load(file, "protobuf", load_external_data=False).metadata_props}
    except DecodeError:
        return False
    return keys == {"format_version", "classes", "preprocessing"}


def export_onnx(
    network: Network, expected: Preprocessing, pixel_range: Sequence[float] | None, classes: Sequence[str], out: Path
) -> None:
    """With a `pixel_range`, the graph takes floats."""
    require("onnx")
    if out.suffix != ".onnx":
        raise FastudaError(f"--out must end in .onnx, not {out.name!r}.")
    output = Output(out, "a model that fastuda exported", _is_export)
    output.check()
    classifier, size = _Classifier(network, expected, pixel_range).eval(), expected.image_size
    height, width = stored_size(size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from inside the exporter
        program = torch.onnx.export(
            classifier,
            (torch.zeros(2, height, width, 3, dtype=torch.float32 if classifier.range else torch.uint8),),
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    inside = {"center_crop": size, "mean": expected.mean, "std": expected.std}
    preprocessing = {"input": "uint8 NHWC RGB", "resize": [width, height], "filter": "bilinear", "in_graph": inside}
    if classifier.range:
        preprocessing |= {"input": "float32 NHWC RGB", "in_graph": inside | {"pixel_range": classifier.range}}
    version = DEEP_VERSION if classifier.range else BYTES_VERSION
    described = {"format_version": version, "classes": classes, "preprocessing": preprocessing}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in described.items()})
    with output.writing() as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
