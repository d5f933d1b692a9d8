"""The floor, and the parts of a step that several benchmarks share."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor, nn

from fastuda.api.job import Job
from fastuda.memory.bank import Bank
from fastuda.memory.search import torch_search
from fastuda.methods import Context, Embeddings, Outputs, Survey, Term
from fastuda.methods.registry import known_terms
from fastuda.models.fused_resnet import FusedResNet
from fastuda.models.network import EMBEDDING, Head, Network, View
from fastuda.models.preprocessing import sides
from fastuda.recipes.settings import make_config
from fastuda.runtime.devices import DTYPES, autocast, keep_freed_memory
from fastuda.training.replay import EAGER_STEPS, Replay


def random_survey(context: Context, device: torch.device) -> Survey:
    """Banks to time steps with. Their values do not matter, and real ones take a pass over the data."""

    def unit(rows: int) -> Tensor:
        return nn.functional.normalize(torch.randn(rows, EMBEDDING, device=device), dim=1)

    target = Embeddings(unit(context.target_images), torch.randn(context.target_images, context.classes).softmax(1))
    return Survey(lambda: unit(context.source_images), lambda: target, torch.zeros(context.source_images))


def total_loss(terms: list[Term], views: tuple[View, ...], labels: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """`source` and `target` are the images' positions. It is taken halfway through a run."""
    index = {"source": source, "weak": target, "strong": target}
    outputs = Outputs(dict(zip(index, views, strict=False)), index, {"source": labels}, views[0].z.new_full((), 0.5))
    loss = nn.functional.cross_entropy(outputs.source.logits, outputs.source_labels)
    return loss + sum(term.options.weight * value for term in terms for value in term(outputs).values())


def floor(job: Job, device: torch.device) -> Callable[[], object]:
    """The backbone and its optimizer alone, on a resident batch, with every trick that fastuda knows."""
    config, dtype = job.config, DTYPES[job.config.precision]
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    backbone = job.model.network.backbone.to(device, memory_format=torch.channels_last).train()
    forward = FusedResNet(backbone) if config.fuse_backbone else backbone
    forward = torch.compile(forward, dynamic=False) if config.compile is True else forward
    images = torch.randn(3 * config.batch_size, 3, *sides(config.image_size), device=device)
    images = images.to(dtype, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(backbone.parameters(), 1e-4, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)

    def step(_: object) -> dict[str, Tensor]:
        optimizer.zero_grad()
        with autocast(device, dtype):
            features = forward(images)
        features.float().square().mean().backward()
        optimizer.step()
        return {}

    if not config.cuda_graphs:
        return lambda: step({})
    replay, taken = Replay(step, device), count()
    return lambda: replay.warm({}) if next(taken) < EAGER_STEPS else replay({})


def head_step(method: str, sizes: tuple[int, int, int, int], width: int, device: torch.device) -> Callable[[], object]:
    """All of a step but the backbone: the head, the terms with their banks, and SGD, on resident features.

    `sizes` are the classes, the source images, the target images and the batch size.
    """
    options = make_config({"source": ".", "target": ".", "method": method}).term_options()
    head, batch = Head(width, sizes[0]).to(device), sizes[3]
    context = Context(*sizes, torch_search, Network(nn.Identity(), head), 1)
    terms = [known_terms()[name](each, context).to(device) for name, each in options.items()]
    for bank in (module for term in terms for module in term.modules() if isinstance(module, Bank)):
        bank.rows.uniform_(0, 2 / context.classes)
    optimizer = torch.optim.SGD(nn.ModuleList([head, *terms]).parameters(), 1e-4, momentum=0.9, fused=True)
    features = torch.randn(
        max((term.views for term in terms), default=1) * batch, width, device=device, requires_grad=True
    )
    labels, source, target = (torch.randint(size, (batch,), device=device) for size in context[:3])

    def step() -> None:
        optimizer.zero_grad()
        total_loss(terms, head(features).split(batch), labels, source, target).backward()
        optimizer.step()

    return step
