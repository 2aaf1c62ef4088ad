"""Backbones through torch.compile, held against the eager ones before they are believed."""

import contextlib
import logging
import types
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from trainer.models.backbone import Backbone

_log = logging.getLogger(__name__)
# Compiled code rounds at other places. It may be this many times as far from float32 as eager code is, plus a floor.
_MOST_ROUNDING, _ROUNDING_FLOOR = 3.0, 1e-2
_OPERATIONS_A_SECOND = 2.5e14  # compiled backbones reach 1.4 to 3.8 times 10^14 on Hopper


@torch.no_grad()
def forward_operations(backbone: Backbone, image_size: int) -> int:
    """The floating-point operations of one image's pass."""
    # The counter does not know a CPU's fused attention.
    with _leaving_no_trace(backbone), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        backbone.pooled(backbone.mean.new_zeros(2, 3, image_size, image_size))
    return counter.get_total_flops() // 2


def expected_rate(backbone: Backbone, image_size: int, passes: float) -> float:
    """About how many images a second a fast GPU takes, if each costs this many forward passes."""
    return _OPERATIONS_A_SECOND / max(1, passes * forward_operations(backbone, image_size))


class Compiler:
    """Compiles backbones on first use. If one fails to compile or gives other features, all go on eagerly."""

    def __init__(self, agree: Callable[[str], str] = lambda failure: failure) -> None:
        """`agree` turns this rank's failure, or the empty text, into that of any rank."""
        self.failure, self._agree = "", agree
        self._checked: set[tuple[Backbone, bool, bool]] = set()
        self._taken: list[Backbone] = []
        # With torch's own random numbers, dropout hides the same features as in an eager pass.
        self._compiled = torch.compile(_pooled, dynamic=False, options={"fallback_random": True})

    def take_over(self, backbone: Backbone) -> None:
        """A step's passes are compiled from now on. Evaluation, in float32 and with few calls, stays eager."""

        def pooled(own: Backbone, images: Tensor) -> Tensor:
            in_a_step = own.training or torch.is_autocast_enabled(images.device.type)
            return self.pooled(own, images) if in_a_step else _pooled(own, images)

        backbone.pooled = types.MethodType(pooled, backbone)  # type: ignore[method-assign]
        self._taken.append(backbone)

    def hand_back(self) -> None:
        while self._taken:
            del self._taken.pop().pooled

    def pooled(self, backbone: Backbone, images: Tensor) -> Tensor:
        if not backbone.training:  # anchors and last batches come in many sizes
            torch._dynamo.maybe_mark_dynamic(images := images.view_as(images), 0)
        kind = backbone, backbone.training, torch.is_grad_enabled()
        if not self.failure and kind not in self._checked:
            self._checked.add(kind)
            if failure := self._agree(self._trial(backbone, images)):
                self.failure = failure
                _log.warning("compile: %s. The run goes on without compiling.", failure)
        return (_pooled if self.failure else self._compiled)(backbone, images)

    def _trial(self, backbone: Backbone, images: Tensor) -> str:
        with torch.no_grad():
            with _leaving_no_trace(backbone), torch.autocast(images.device.type, enabled=False):
                exact = _pooled(backbone, images.float())
            with _leaving_no_trace(backbone):
                eager = _pooled(backbone, images)
        torch.clear_autocast_cache()  # its copies of the weights were made without gradients
        try:
            # The backward pass is compiled now too, where its failure can still be undone.
            with (
                _leaving_no_trace(backbone),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                torch._dynamo.config.patch(recompile_limit=256),  # all backbones of all runs share one function
            ):
                compiled = self._compiled(backbone, images).detach()
        except torch._dynamo.exc.TorchDynamoException as error:
            return f"the backbone did not compile ({str(error).strip().partition(chr(10))[0][:200]})"
        allowed = _MOST_ROUNDING * (eager - exact).norm() + _ROUNDING_FLOOR * exact.norm()
        is_alike = (compiled - exact).norm() <= allowed or not allowed.isfinite()
        return "" if is_alike else "the compiled backbone's features differ from the eager one's"


def _pooled(backbone: Backbone, images: Tensor) -> Tensor:
    return type(backbone).pooled(backbone, images)


@contextlib.contextmanager
def _leaving_no_trace(backbone: nn.Module) -> Iterator[None]:
    """Puts back the running statistics and the random numbers."""
    buffers = [(buffer, buffer.clone()) for buffer in backbone.buffers()]
    with torch.random.fork_rng({buffer.device for buffer, _ in buffers if buffer.is_cuda}):
        try:
            yield
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)  # autograd would take a plain copy for a change to what it has saved
