"""One training step: fixed shapes, no host read, and all its state in tensors, so that it can be captured."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastuda import losses
from fastuda.backends import DTYPES
from fastuda.config import Config
from fastuda.losses.plain import information
from fastuda.methods.term import Outputs, Term
from fastuda.models.fused_resnet import FusedResNet
from fastuda.models.network import Network
from fastuda.pipelines.loader import Inputs, Loader
from fastuda.pipelines.plan import Views
from fastuda.training.guard import Guard
from fastuda.training.launch import average_gradients, gather_views
from fastuda.training.optimizer import make_optimizer, optimizer_state, set_learning_rates

Values = dict[str, Tensor]


def views_needed(terms: Sequence[Term]) -> Views:
    return max((term.views for term in terms), default=Views.SOURCE)


class Step:
    def __init__(
        self, config: Config, accelerator: Accelerator, network: Network, terms: Sequence[Term], loader: Loader
    ) -> None:
        self.config, self.accelerator, self.network, self.loader = config, accelerator, network, loader
        self.terms = nn.ModuleDict({term.name: term for term in terms}).to(accelerator.device)
        # A frozen backbone's loader gives features. The wrapper keeps Accelerate's changes off the backbone itself.
        self.backbone: nn.Module = nn.Identity() if config.freeze_backbone else nn.Sequential(network.backbone)
        self.trained = nn.ModuleDict({"backbone": self.backbone, "head": network.head, "terms": self.terms})
        self.replicated = [*network.head.parameters(), *self.terms.parameters()]
        self.optimizer = make_optimizer(
            config.optimizer, self.backbone.parameters(), self.replicated, accelerator.device
        )
        self.guard = Guard([self.trained], accelerator.device)
        self.count = torch.zeros((), dtype=torch.int64, device=accelerator.device)

        self._scaled_optimizer = accelerator.prepare_optimizer(self.optimizer, device_placement=False)
        learns = any(parameter.requires_grad for parameter in self.backbone.parameters())
        encoder = FusedResNet(network.backbone) if config.fuse_backbone else nn.Sequential(self.backbone)
        self._encode = accelerator.prepare_model(encoder, evaluation_mode=not learns)

    @cached_property
    def _compiled(self) -> tuple[Callable[..., Tensor], Callable[..., Values]]:
        return torch.compile(self._encode, dynamic=False), torch.compile(self.objective, dynamic=False)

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
        return dict(self.accelerator.scaler.state_dict()) if self.accelerator.scaler else {}

    def restore(self, tensors: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(tensors[name])
        if self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(scaler)

    def objective(self, terms: Sequence[Term], features: Tensor, batch: Tensor, progress: Tensor) -> Values:
        """`loss`, its weighted parts, and two figures to watch. `batch` holds the source labels and both indexes."""
        views = self.network.head(features).split(self.config.batch_size)
        outputs = Outputs(views, batch[0], batch[1], batch[2], progress)

        logits, labels = outputs.source.logits, outputs.source_labels
        values = {"source": cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing)}
        for term in terms:
            for name, value in term(outputs).items():
                values[f"{term.name}.{name}"] = term.options.weight * value
        values["loss"] = torch.stack(list(values.values())).sum()
        values["source_accuracy"] = 100 * (logits.argmax(1) == labels).float().mean()
        if len(views) > 1:
            values["target_information"] = information(outputs.weak.p.detach())
        return values

    def __call__(self, terms: Sequence[Term], inputs: Inputs, compiled: bool = False) -> Values:
        accelerator = self.accelerator
        encode, objective = self._compiled if compiled else (self._encode, self.objective)
        progress = self.count / self.config.steps
        set_learning_rates(self.optimizer, progress)
        self.optimizer.zero_grad()
        statistics = self.guard.remember()

        features = encode(self.loader.render(inputs, DTYPES[self.config.precision]))
        features = gather_views(accelerator, features, views_needed(terms))
        with losses.use(self.config.losses):
            values = objective(terms, features, inputs["batch"], progress)
        # A loss that is not finite may still have finite gradients. Spoil them, so that one check covers both.
        loss = values["loss"]
        accelerator.backward(loss * (1 + 0 * loss.detach()))
        average_gradients(accelerator, self.replicated)

        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        bad = self.guard.judge(gradients, statistics)
        host_decides = accelerator.device.type == "mps"  # whose fused optimizers refuse the flag below
        if accelerator.scaler is None and not host_decides:  # fp16's scaler sets the flag itself
            self.optimizer.found_inf = bad.float()  # type: ignore[attr-defined]
        if not (host_decides and bad):
            self._scaled_optimizer.step()
        self.count += 1
        return {name: value.detach() for name, value in values.items()}
