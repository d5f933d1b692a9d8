"""One training step: fixed shapes, no host read, and all its state in tensors, as a CUDA graph needs."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastuda import losses
from fastuda.loaders.loader import Inputs
from fastuda.loaders.streams import Stream
from fastuda.methods.stage import Stage, Update, Values
from fastuda.methods.streams import Outputs
from fastuda.models.fused_resnet import FusedResNet
from fastuda.models.network import Head, Network, View
from fastuda.training.guard import Guard
from fastuda.training.optimizer import OptimizerConfig, make_optimizer, optimizer_state, set_learning_rates
from fastuda.training.team import Team


class StepSettings(NamedTuple):
    steps: int
    optimizer: OptimizerConfig
    losses: str
    fuse_backbone: bool


class Encoded(NamedTuple):
    """The features of streams that went through a backbone together, and so share its BatchNorm statistics."""

    names: tuple[str, ...]
    head: Head
    features: Tensor
    gradient: bool


class Batch(NamedTuple):
    """One step's inputs, by stream."""

    positions: dict[str, Tensor]
    labels: dict[str, Tensor]
    progress: Tensor


def objective(update: Update, encoded: list[Encoded], batch: Batch) -> tuple[Tensor, Values, Values]:
    """The loss, its parts, and the figures to watch."""
    views: dict[str, View] = {}
    for names, head, features, gradient in encoded:
        view = head(features)
        view = view if gradient else View(*[tensor.detach() for tensor in view])
        views.update(zip(names, view.split(len(features) // len(names)), strict=True))
    outputs = Outputs(views, *batch)
    parts = {name: value for loss in update.losses for name, value in loss(outputs).items()}
    return torch.stack(list(parts.values())).sum(), parts, update.watched(outputs)


class Step:
    """`modules` are the method's own. `render` makes a loader's views, and `labelled` names the data with labels."""

    def __init__(
        self,
        team: Team,
        network: Network,
        modules: nn.Module,
        render: Callable[[Inputs, torch.dtype], Tensor],
        labelled: Collection[str],
        settings: StepSettings,
    ) -> None:
        self.team, self.network, self.render, self.labelled, self.settings = team, network, render, labelled, settings
        backbone = nn.Sequential(network.backbone)  # the wrapper keeps Accelerate's changes off the backbone itself
        self.trained = nn.ModuleDict({"backbone": backbone, "head": network.head, "terms": modules.to(team.device)})
        self.replicated = [*network.head.parameters(), *modules.parameters()]
        self.optimizer = make_optimizer(settings.optimizer, backbone.parameters(), self.replicated, team.device)
        self.guard = Guard([self.trained], team.device)
        self.count = torch.zeros((), dtype=torch.int64, device=team.device)

        self._scaled_optimizer = team.accelerator.prepare_optimizer(self.optimizer, device_placement=False)
        learns = any(parameter.requires_grad for parameter in backbone.parameters())
        encoder = FusedResNet(network.backbone) if settings.fuse_backbone else nn.Sequential(backbone)
        self._plain = team.accelerator.prepare_model(encoder, evaluation_mode=not learns), objective

    @cached_property
    def _compiled(self) -> tuple[Callable[..., Any], ...]:
        return tuple(torch.compile(function, dynamic=False) for function in self._plain)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        parts = {
            "model": self.trained.state_dict(),
            "optimizer": optimizer_state(self.optimizer),
            "guard": self.guard.state_dict(),
            "step": {"count": self.count},
        }
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def state_on_host(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}

    def scaler_state(self) -> dict[str, Any]:
        scaler = self.team.accelerator.scaler
        return dict(scaler.state_dict()) if scaler else {}

    def restore(self, tensors: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(tensors[name])
        if self.team.accelerator.scaler:
            self.team.accelerator.scaler.load_state_dict(scaler)

    def __call__(self, stage: Stage, inputs: Inputs, compiled: bool = False) -> Values:
        """The parts of the loss, then `loss`, then the figures to watch. A repeated update gives its last values."""
        encode, evaluate = self._compiled if compiled else self._plain
        names = [stream.name for stream in stage.streams]
        with_labels = [stream.name for stream in stage.streams if stream.data in self.labelled]
        rows = inputs["batch"].unbind()  # each stream's positions, then the labels of those that have any
        index, labels = dict(zip(names, rows, strict=False)), dict(zip(with_labels, rows[len(names) :], strict=True))
        batch = Batch(index, labels, self.count / self.settings.steps)
        set_learning_rates(self.optimizer, batch.progress)
        images = self.render(inputs, self.team.dtype)

        totals: dict[Update, Tensor] = {}
        parts: Values = {}
        watched: Values = {}
        verdicts = []
        for update in (each for each in stage.updates for _ in range(each.repeat)):
            self.optimizer.zero_grad()
            statistics = self.guard.remember()
            encoded = [self._encode(update, each, images, names, encode) for each in _passes(update, names)]
            with losses.use(self.settings.losses):
                totals[update], own_parts, own_watched = evaluate(update, encoded, batch)
            verdicts.append(self._descend(totals[update], update, statistics))
            parts, watched = parts | own_parts, watched | own_watched
        self.guard.count(reduce(torch.logical_or, verdicts))
        self.count += 1
        values = parts | {"loss": reduce(torch.add, totals.values())} | watched
        return {name: value.detach() for name, value in values.items()}

    def _encode(
        self, update: Update, streams: list[Stream], images: Tensor, order: list[str], encode: Callable[..., Tensor]
    ) -> Encoded:
        names, network, gradient = [stream.name for stream in streams], streams[0].network, streams[0].gradient
        if names != order:
            each = images.chunk(len(order))
            images = torch.cat([each[order.index(name)] for name in names])
        learns = network is None and gradient and (update.changes is None or self.network.backbone in update.changes)
        with torch.set_grad_enabled(learns):
            features = network.encode(images).float() if network else encode(images)
        features = self.team.gather_streams(features, len(names))
        return Encoded(tuple(names), (network or self.network).head, features, gradient)

    def _descend(self, loss: Tensor, update: Update, statistics: Tensor) -> Tensor:
        """Returns whether the update was skipped."""
        accelerator = self.team.accelerator
        # A loss that is not finite may still have finite gradients. Spoil them, so that one check covers both.
        accelerator.backward(loss * (1 + 0 * loss.detach()), inputs=update.parameters)
        self.team.average_gradients(self.replicated)
        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        bad = self.guard.judge(gradients, statistics)
        host_decides = self.team.device.type == "mps"  # whose fused optimizers refuse the flag below
        if accelerator.scaler is None and not host_decides:  # fp16's scaler sets the flag itself
            self.optimizer.found_inf = bad.float()  # type: ignore[attr-defined]
        if not (host_decides and bad):
            self._scaled_optimizer.step()
        return bad


def _passes(update: Update, order: list[str]) -> list[list[Stream]]:
    """Those without gradient go first: at each pass DDP writes to buffers that a waiting backward pass needs."""
    groups: dict[object, list[Stream]] = {}
    for stream in sorted(update.streams, key=lambda stream: (stream.gradient, order.index(stream.name))):
        groups.setdefault((stream.network, stream.gradient), []).append(stream)
    return list(groups.values())
