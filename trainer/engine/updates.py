"""Takes the steps of a method that lists its own updates: phases, turns, or gradients that are weighed apart."""

import numpy as np
import torch
from torch import Tensor, nn

from trainer.collectives import broadcast_tensors, mean_over_ranks, world_size
from trainer.engine.stepper import AUTOCAST_TYPES, OptimizerState, Stepper, named_values
from trainer.methods.base import Batches, Gradients, Method, Step, Update


def has_own_updates(method: Method) -> bool:
    return method.updates(Step(0, 1, lambda stream: np.empty(0))) is not None


class UpdatesStepper(Stepper):
    """Averages each update's gradients in one message. torch's DDP wrapper would wait for those of all parameters."""

    def _join_ranks(self) -> None:
        self.name = "ddp" if world_size() > 1 else "single"
        with torch.no_grad():
            broadcast_tensors(list(self.method.parameters()))

    def _learn(self, micro_batches: list[Batches], step: Step) -> Tensor:
        """A name that several updates share is logged from the last, and the total is the sum over the names."""
        named: dict[str, Tensor] = {}
        weighted: dict[str, Tensor] = {}
        for update in self.method.updates(step) or ():
            for parameter, gradient in self._gradients(update, micro_batches, step, named, weighted).items():
                # The fused optimisers need the parameter's own layout.
                same_layout = gradient.stride() == parameter.stride()
                parameter.grad = gradient if same_layout else torch.empty_like(parameter).copy_(gradient)
            self._update()
        named.pop("loss/total", None)
        named["loss/total"] = sum(weighted.values(), torch.zeros((), device=self.device))
        self.value_names = list(named)
        return torch.stack(list(named.values()))

    def _gradients(
        self,
        update: Update,
        micro_batches: list[Batches],
        step: Step,
        named: dict[str, Tensor],
        weighted: dict[str, Tensor],
    ) -> Gradients:
        parameters = [parameter for parameter in update.trains if parameter.requires_grad]
        others: Gradients = {}
        apart: Gradients = {}
        values = []
        for batches in micro_batches:
            with torch.autocast(self.device.type, dtype := AUTOCAST_TYPES[self.precision], enabled=dtype is not None):
                losses = update.losses(batches, step)
            terms = {name: term * losses.weights.get(name, 1) for name, term in losses.terms.items()}
            values.append(named_values(losses, losses.total()))
            if update.apart is not None:
                self._add_gradient(apart, terms.pop(update.apart), parameters, again=True)
            self._add_gradient(others, torch.stack(list(terms.values())).sum(), parameters)
        named |= {name: torch.stack([part[name].detach().float() for part in values]).mean() for name in values[0]}
        weighted |= {name: named[f"loss/{name}"] * losses.weights.get(name, 1) for name in losses.terms}
        _average(others)
        if update.apart is None:
            return others
        _average(apart)
        assert update.weigh is not None, "a term that is taken apart needs `weigh`"
        of_apart, of_others = update.weigh(apart, others)
        combined = {parameter: gradient * of_others for parameter, gradient in others.items()}
        for parameter, gradient in apart.items():
            combined[parameter] = gradient * of_apart + combined.get(parameter, 0)
        return combined

    def _add_gradient(self, sums: Gradients, loss: Tensor, parameters: list[nn.Parameter], again: bool = False) -> None:
        scaled = self.scaler.scale(loss / self.config.accumulate)
        gradients = torch.autograd.grad(scaled, parameters, retain_graph=again, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient

    def optimizer_state(self) -> OptimizerState:
        """Adam's count of updates differs from parameter to parameter here, so each is stored."""
        result = super().optimizer_state()
        states = {name: self.optimizer.state[parameter] for name, parameter in self.trained.items()}
        result.tensors |= self._on_first_rank({f"{n}/step": s["step"] for n, s in states.items() if "step" in s})
        return result

    def restore(self, stored: OptimizerState | None) -> None:
        super().restore(stored)
        for name, parameter in self.trained.items():
            if stored and f"{name}/step" in stored.tensors:
                self.optimizer.state[parameter]["step"].copy_(stored.tensors[f"{name}/step"])


def _average(gradients: Gradients) -> None:
    if world_size() > 1 and gradients:
        flat = mean_over_ranks(torch.cat([gradient.flatten() for gradient in gradients.values()]))
        parts = flat.split([parameter.numel() for parameter in gradients])
        gradients.update(
            {parameter: part.view(parameter.shape) for parameter, part in zip(gradients, parts, strict=True)}
        )
