"""Compile every kernel for one architecture with no GPU, as the package launches it, and print what each uses."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastuda.kernels import augment, batch_norm, cross_correlation, instance_correlation, leco, max_pool, mcc


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_loss(module, inputs, settings):
    saved = module.allocate(*inputs)
    module.forward(*inputs, tensor(), *saved, *settings)
    for side, each in enumerate(inputs[:2]):
        module.backward(torch.empty_like(each), tensor(), side, *inputs, *saved, *settings)


def launch_resnet_layers(x):
    norm = torch.nn.BatchNorm2d(x.shape[1], device="meta")
    x = max_pool.max_pool(batch_norm.batch_norm(x, norm, relu=True))
    x = batch_norm.batch_norm(x, norm.eval(), relu=True)
    sum(batch_norm.residual_batch_norm(x, norm.train(), batch_norm.batch_norm(x, norm, relu=False))).sum().backward()


def launch_all(cases):
    for batch, classes, bank, size, dtype in cases:
        logits, z = tensor(batch, classes, dtype=dtype), tensor(batch, 256, dtype=dtype)
        launch_loss(cross_correlation, [logits, logits], [0.0])
        launch_loss(mcc, [logits], [0.4, 1.0])
        launch_loss(leco, [logits, logits], [0.4])
        launch_loss(instance_correlation, [z, z, tensor(bank, 256, dtype=dtype)], [10.0, 1e-3, 1e-6, 0.0])
        images, integers = (
            tensor(9, size * 8 // 7, size * 8 // 7, 3, dtype=torch.uint8),
            tensor(3 * batch, 4, dtype=torch.int32),
        )
        views = torch.bfloat16 if dtype == torch.float32 else dtype
        augment.render_views(images, integers, tensor(batch, 2, 8), integers, tensor(3), tensor(3), (size, size), views)
        launch_resnet_layers(tensor(batch, 64, size, size, dtype=dtype).requires_grad_())


def main(architecture, cases):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    run, compiled = triton.JITFunction.run, {}

    def compile_only(function, *args, **kwargs):
        kernel = run(function, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = (f"{function.__module__.rpartition('.')[2]}.{function.__name__}", kernel)

    triton.JITFunction.run = compile_only
    launch_all([(*case[:-1], getattr(torch, case[-1])) for case in cases])
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        for name, kernel in compiled.values():
            binary.write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
            used = {key.lower(): int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
            print(
                json.dumps(
                    {"kernel": name, "shared": kernel.metadata.shared, "fma": kernel.metadata.enable_fp_fusion, **used}
                )
            )


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
