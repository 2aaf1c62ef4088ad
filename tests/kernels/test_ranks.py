"""NT-Xent on several ranks against one process. One launch runs all cases, as starting it is most of the cost."""

import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from concept_kernels import nt_xent
from tests.kernels.support import assert_near, leaves, random, simclr_loss

# Each rank's pairs, the leading shape, and the type (float64 takes the plain path).
CASES = {
    "equal": ((8, 8), (), torch.float32),
    "unequal and batched": ((70, 3), (2,), torch.float32),
    "too large to repeat on each rank": ((500, 30), (), torch.float32),
    "large, and one rank empty": ((0, 520), (), torch.float64),
    "one rank empty": ((0, 5), (), torch.float32),
    "plain path": ((4, 7), (), torch.float64),
}
ON_TWO_GPUS = pytest.param(
    "nccl", marks=[pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
)


def encoder_and_images(case, device="cpu"):
    counts, groups, dtype = CASES[case]
    torch.manual_seed(0)
    return torch.nn.Linear(6, 5).to(device, dtype), random(2, *groups, sum(counts), 6, dtype=dtype, device=device)


def refusal(call):
    try:
        call()
    except (ValueError, NotImplementedError) as error:
        return str(error)
    return "not refused"


def run_rank(rank, backend, port, folder):
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    world, results = dist.group.WORLD, {}

    def train(case, loss_function):
        encoder, images = encoder_and_images(case, device)
        model = DistributedDataParallel(encoder)
        loss = loss_function(*model(images.split(CASES[case][0], dim=-2)[rank]), 0.2, world)
        loss.backward()
        return loss.detach().cpu(), encoder.weight.grad.cpu()

    a, b = leaves(*random(2, 3, 4 + rank, device=device))
    results["unlike widths"] = refusal(lambda: nt_xent(a, b, group=world))
    loss = nt_xent(a[:, :4], b[:, :4], group=world)
    results["double backward"] = refusal(lambda: torch.autograd.grad(loss, a, create_graph=True))
    results["all empty"] = nt_xent(a[:0, :4], b[:0, :4], group=world).item()
    results |= {case: train(case, nt_xent) for case in CASES}
    keys_before = store.num_keys()
    for _ in range(20):
        nt_xent(a[:, :4], b[:, :4], group=world)
    results["new keys"] = store.num_keys() - keys_before
    results["compiled"] = train("equal", torch.compile(nt_xent, fullgraph=True, backend="aot_eager"))
    results["promised"] = train("equal", functools.partial(nt_xent, equal_shapes=True))
    alone = [dist.new_group([member]) for member in range(2)][rank]
    results["alone"] = nt_xent(a, b, group=alone).item(), nt_xent(a, b).item()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["gloo", ON_TWO_GPUS])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(run_rank, (request.param, server.port, folder), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", [*CASES, "compiled", "promised"])
def test_loss_and_parameter_gradients_equal_one_process(ranks, case):
    encoder, images = encoder_and_images(case if case in CASES else "equal")
    loss = simclr_loss(*encoder.double()(images.double()), 0.2)
    loss.backward()
    assert ranks[0][case][0] == ranks[1][case][0]
    for results in ranks:
        assert_near(results[case][0], loss, 1e-6)
        assert_near(results[case][1], encoder.weight.grad, 1e-5)


def test_every_rank_refuses_unlike_widths(ranks):
    assert all("rank 0 has G=1, d=4" in (text := results["unlike widths"]) and "d=5" in text for results in ranks)


def test_double_backward_is_refused(ranks):
    assert all("no double backward" in results["double backward"] for results in ranks)


def test_all_ranks_empty_gives_zero(ranks):
    assert [results["all empty"] for results in ranks] == [0, 0]


def test_the_store_does_not_grow_with_every_call(ranks):
    assert all(results["new keys"] < 20 for results in ranks)


def test_a_group_of_one_is_no_group(ranks):
    assert all(with_group == without for with_group, without in (results["alone"] for results in ranks))
