"""Where in an image a concept is. A part model computes that; for any other it is gradient times activation.

That is taken in the last layer whose places reach the concept: a convolutional network's last map, and in a ViT the
patches as the class token last reads them. Where a concept rests mostly on an inner block's features, it is the block
below, which all of them come from.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn

from trainer.evaluation.effects import effects_on_one
from trainer.models.backbone import Backbone
from trainer.models.classifier import Classifier, Prediction
from trainer.models.inner_features import blocks_of
from trainer.models.parts import part_model_in

MARKED_SHARE = 0.2
_FAINTEST, _DECIDING = 0.15, 3
_COARSEST_SIDE = 4
_BLUR = 1 / 22  # of the side: attention is spiky, and this is 0.7 of a patch in a grid of 16
_SATURATED, _MOST_HALVINGS = 1e-3, 12


class Trace:
    """One image's pass through a model, kept so that any concept can be followed back to its places."""

    _model: Classifier
    code: Tensor
    prediction: Prediction

    @staticmethod
    def of(model: Classifier, pixels: Tensor) -> "Trace":
        return (_RegionTrace if part_model_in(model) else _GradientTrace)(model, pixels)

    def map_of(self, column: int) -> np.ndarray:
        """float32 [size, size]: 1 where the image speaks most for the concept, and 0 where it does not."""
        raise NotImplementedError

    @torch.no_grad()
    def deciding_concepts(self) -> list[int]:
        """The few present concepts that give most to the class. There is always one, if need be an absent one."""
        model, label = self._model, int(self.prediction.logits.argmax())
        is_switched = model.concepts_are_probabilities
        worth = effects_on_one(model, self.code, label) if is_switched else model.contributions(self.code, label)[0]
        is_present = self.prediction.concepts[0] >= (0.5 if is_switched else 0)
        order = worth.argsort(descending=True, stable=True)
        first, *others = order[is_present[order]].tolist() or order[:1].tolist()
        return [first, *(column for column in others if worth[column] > 0)][:_DECIDING]


class _RegionTrace(Trace):
    @torch.no_grad()
    def __init__(self, model: Classifier, pixels: Tensor) -> None:
        parts = part_model_in(model)
        assert parts is not None
        regions, shares = parts.backbone.regions_and_shares(pixels)
        self._model, self._size, self._shares, self._logits = (
            model,
            pixels.shape[-1],
            shares[0],
            parts.in_regions(regions)[0],
        )
        self.code = self._logits.amax(0, keepdim=True)
        self.prediction = model.decide(self.code)

    def map_of(self, column: int) -> np.ndarray:
        """Each patch has the concept's probability in its region."""
        grid = (self._logits[:, column].double().sigmoid()[:, None, None] * self._shares).sum(0)
        return _enlarged(grid.cpu().numpy(), self._size)


class _GradientTrace(Trace):
    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(self, model: Classifier, pixels: Tensor) -> None:
        self._model, self._size = model, pixels.shape[-1]
        with _recording(model) as layers, _recording_inner(model.first_backbone()) as self._inner:
            self._code = model.encode(pixels.clone().requires_grad_())  # a frozen backbone would record no graph
        self._layers = sorted(layers, key=lambda layer: _as_grid(layer).shape[1] < _COARSEST_SIDE)
        self.code = self._code.detach()
        with torch.no_grad():
            self.prediction = model.decide(self.code)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def map_of(self, column: int) -> np.ndarray:
        concept, layers = _unsaturated(self._model, self._code, column), self._layers
        if self._inner and concept.requires_grad and self._rests_on_inner(concept):
            layers = [self._inner["below"], *layers]
        return _enlarged(_evidence(concept, layers), self._size)

    def _rests_on_inner(self, concept: Tensor) -> bool:
        backbone, pooled = self._model.first_backbone(), self._inner["pooled"]
        assert backbone.whitening is not None
        (gradient,) = torch.autograd.grad(concept, pooled, retain_graph=True)
        products = gradient * (F.normalize(pooled, dim=1) - backbone.whitening.centre)
        own, *inner = (float(part.sum().abs()) for part in products.detach().split(list(backbone.part_widths), 1))
        return sum(inner) > own


def marked(concept_map: np.ndarray) -> np.ndarray:
    """The fifth of the image that speaks most for the concept, without its faintest parts.

    Around a thin object, these would be scraps of the background.
    """
    return concept_map > max(_FAINTEST, float(np.quantile(concept_map, 1 - MARKED_SHARE)))


@contextlib.contextmanager
def _recording(model: Classifier) -> Iterator[list[Tensor]]:
    """Gives a list that afterwards holds the outputs that have places: backbone by backbone, the last first."""
    layers: list[Tensor] = []
    recorded: list[list[Tensor]] = []
    with contextlib.ExitStack() as hooks:
        for backbone in (module for module in model.modules() if isinstance(module, Backbone)):
            outputs: list[Tensor] = []
            recorded.append(outputs)

            def record(_module: nn.Module, _inputs: Any, output: Any, outputs: list[Tensor] = outputs) -> None:
                output = output[0] if isinstance(output, tuple) and output else output
                if isinstance(output, Tensor) and output.requires_grad and _has_places(output):
                    outputs.append(output)

            # Only blocks and norms: the layers inside attention hold keys and weights, which are not laid out so.
            for module in backbone.net.modules():
                if any(True for _ in module.children()) or "Norm" in type(module).__name__:
                    hooks.enter_context(module.register_forward_hook(record))
        yield layers
    layers += [output for outputs in recorded for output in reversed(outputs)]


@contextlib.contextmanager
def _recording_inner(backbone: Backbone) -> Iterator[dict[str, Tensor]]:
    """Afterwards it holds the `pooled` features and the input of their inner block, `below`, if there is one."""
    seen: dict[str, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        if backbone.inner is not None and backbone.whitening is not None:
            block = blocks_of(backbone.net)[int(backbone.inner.block) - 1]
            hooks.enter_context(block.register_forward_pre_hook(lambda _, given: seen.update(below=given[0])))
            hooks.enter_context(
                backbone.whitening.register_forward_pre_hook(lambda _, given: seen.update(pooled=given[0]))
            )
        yield seen


def _has_places(output: Tensor) -> bool:
    if output.ndim not in (3, 4) or len(output) != 1:
        return False
    _, rows, columns = _as_grid(output).shape
    return rows == columns > 1


def _as_grid(output: Tensor) -> Tensor:
    """[channels, rows, columns], from tokens or from a map with its channels first or last."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])  # class and register tokens come first
        return output[0, -(side**2) :].T.unflatten(1, (side, side))
    return output[0] if output.shape[2] == output.shape[3] else output[0].permute(2, 0, 1)


def _unsaturated(model: Classifier, code: Tensor, column: int) -> Tensor:
    """A probability of 1 has no gradient. A shrunken code has the same direction, and a logit nearer to 0."""
    for halvings in range(_MOST_HALVINGS):
        value = model.decide(code / 2**halvings).concepts[0, column]
        if not model.concepts_are_probabilities or _SATURATED < value < 1 - _SATURATED:
            break
    return value


def _evidence(concept: Tensor, layers: list[Tensor]) -> np.ndarray:
    """For each place, how far the concept would fall, to first order, if it were like the image's mean place."""
    for layer in layers if concept.requires_grad else ():
        (gradient,) = torch.autograd.grad(concept, layer, retain_graph=True, allow_unused=True)
        if gradient is not None and _as_grid(gradient).any():
            activations = _as_grid(layer.detach()).double()
            products = (activations - activations.mean((1, 2), keepdim=True)) * _as_grid(gradient)
            return products.sum(0).cpu().numpy()
    return np.zeros((1, 1))


def _enlarged(grid: np.ndarray, size: int) -> np.ndarray:
    smooth = torch.from_numpy(gaussian_filter(grid, _BLUR * len(grid), mode="nearest"))
    positive = F.interpolate(smooth[None, None], (size, size), mode="bilinear")[0, 0].clamp(min=0)
    return (positive / positive.max()).nan_to_num().float().numpy()
