import dataclasses

import pytest
import torch

from concept_kernels import backend, backends, plain
from tests.kernels.support import CPU, emulated_cuda_kernels, portable_kernels


def plain_with_small_tiles():
    tiled = dataclasses.replace(plain.TILED_NT_XENT, tile_side=64)
    return dataclasses.replace(plain.KERNELS, negative_lse=tiled.negative_lse, nt_xent=tiled.nt_xent)


BUILDS = {
    "plain": plain_with_small_tiles,
    "portable": lambda: portable_kernels(4),
    "16-lanes": lambda: portable_kernels(16),
    "emulated-cuda": lambda: emulated_cuda_kernels(tile_side=36),
    "emulated-cuda-untiled": lambda: emulated_cuda_kernels(tile_side=None),
    "emulated-tensor-cores": lambda: emulated_cuda_kernels(tile_side=36, fuses=True),
}
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def put_behind_the_ops(name):
    if name in ("cpu", "cuda"):
        assert backend(name) == "native"
        yield torch.device(name)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends._chosen, CPU, BUILDS[name]())
        yield CPU


@pytest.fixture(params=["cpu", "plain", "portable", "16-lanes", ON_GPU])
def device(request):
    """Each full-speed implementation in turn; gives the device to use it on."""
    yield from put_behind_the_ops(request.param)


@pytest.fixture(params=["cpu", "plain", "portable", "16-lanes", "emulated-cuda", "emulated-cuda-untiled", ON_GPU])
def any_device(request):
    """Like `device`, and also the CUDA source run on the CPU, which is too slow for large inputs."""
    yield from put_behind_the_ops(request.param)


@pytest.fixture(params=["cpu", ON_GPU])
def native_device(request):
    yield from put_behind_the_ops(request.param)


@pytest.fixture(params=["emulated-cuda", "emulated-cuda-untiled"])
def emulated_cuda(request):
    yield from put_behind_the_ops(request.param)


@pytest.fixture(params=["emulated-tensor-cores", ON_GPU])
def tensor_cores(request):
    yield from put_behind_the_ops(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
