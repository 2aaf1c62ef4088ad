"""Views that move one domain's look towards another's."""

import numpy as np
import torch

from data_shards.loaders.render import render
from data_shards.loaders.view_plan import plan_view
from data_shards.randomness import Draws
from data_shards.view import Colours, RestyledView

COUNT, SIDE = 400, 12
CROPS = torch.from_numpy(np.random.default_rng(0).integers(256, size=(1, SIDE, SIDE, 3), dtype=np.uint8))
PIXELS = CROPS.permute(0, 3, 1, 2) / 255


def drawn(**fields):
    plan = plan_view(RestyledView(SIDE, **fields), np.full((COUNT, 2), SIDE), Draws((0,), np.arange(COUNT)))
    return render(CROPS.repeat(COUNT, 1, 1, 1), plan, torch.device("cpu")), plan


def test_the_colours_become_the_other_domains():
    own = Colours(*(tuple(part.tolist()) for part in torch.std_mean(PIXELS, (0, 2, 3))[::-1]))
    wanted = Colours((0.3, 0.5, 0.7), (0.05, 0.1, 0.02))
    spread, mean = torch.std_mean(drawn(colours=(own, wanted))[0][0], (1, 2))
    np.testing.assert_allclose([mean, spread], wanted, atol=1e-5)
    means = drawn(colours=(own, wanted), tint=0.5)[0].mean((2, 3))
    np.testing.assert_allclose(means.mean(0), wanted.mean, atol=0.005)
    np.testing.assert_allclose(means.std(0), np.array(wanted.spread) * 0.5 / 3**0.5, rtol=0.1)


def test_turns_are_exact_and_equally_likely():
    turned = torch.cat([PIXELS.rot90(turn, (2, 3)) for turn in range(4)])
    matches = (drawn(turns=4)[0][:, None] - turned).abs().amax((2, 3, 4)) < 1e-4
    assert (matches.sum(1) == 1).all() and matches.sum(0).min() > COUNT / 5


def test_the_magnification_fills_its_range():
    factors = 1 / drawn(magnify=(0.5, 2))[1].warp[:, 0, 0]
    np.testing.assert_allclose(np.quantile(np.log2(factors), [0, 0.5, 1]), [-1, 0, 1], atol=0.12)
