import math

import pytest
import torch

from concept_kernels import backend, concept_mix, nt_xent
from concept_kernels.backends import kernels_for
from tests.kernels.support import mixing_inputs

ones = torch.ones


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"embeddings": ones(4, 6)}, ValueError, r"\[B, K, 2m\].*got \[4, 6\]"),
        ({"embeddings": ones(4, 3, 7)}, ValueError, r"\[B, K, 2m\]"),
        ({"embeddings": ones(4, 3, 0)}, ValueError, "m > 0"),
        ({"embeddings": ones(4, 3, 6).long()}, TypeError, "embeddings must be .*got torch.int64"),
        ({"embeddings": ones(4, 3, 6).to_sparse()}, TypeError, "dense"),
        ({"weight": ones(6, 3)}, ValueError, r"weight must have shape \[3, 6\]"),
        ({"weight": ones(3, 6, device="meta")}, ValueError, "weight is on meta but embeddings is on cpu"),
        ({"bias": None}, TypeError, "bias must be a tensor"),
        ({"bias": ones(3, 1)}, ValueError, r"bias must have shape \[3\]"),
        ({"mask": None}, ValueError, "both or neither"),
        ({"override": None}, ValueError, "both or neither"),
        ({"override": ones(3)}, ValueError, r"override must have shape \[4, 3\]"),
        ({"mask": ones(4, 3)}, TypeError, "mask must be torch.bool"),
    ],
)
def test_concept_mix_names_the_wrong_argument(change, error, message):
    arguments = dict(zip(["embeddings", "weight", "bias", "override", "mask"], mixing_inputs(4, 3, 3), strict=True))
    with pytest.raises(error, match=message):
        concept_mix(**arguments | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": ones(3)}, ValueError, r"\[N, d\] or \[G, N, d\]"),
        ({"a": ones(4, 0)}, ValueError, "d > 0"),
        ({"a": [[1.0]]}, TypeError, "a must be a tensor"),
        ({"b": ones(5, 3)}, ValueError, r"b must have shape \[4, 3\]"),
        ({"b": ones(4, 3).half()}, TypeError, "b must be torch.float32, got torch.float16"),
        ({"b": ones(4, 3, device="meta")}, ValueError, "b is on meta"),
        ({"temperature": 0}, ValueError, "positive"),
        ({"temperature": math.nan}, ValueError, "positive"),
        ({"temperature": math.inf}, ValueError, "finite"),
        ({"temperature": ones(())}, TypeError, "Python number"),
        ({"group": "world"}, TypeError, "process group"),
    ],
)
def test_nt_xent_names_the_wrong_argument(change, error, message):
    with pytest.raises(error, match=message):
        nt_xent(**{"a": ones(4, 3), "b": ones(4, 3)} | change)


def test_native_ops_called_directly_stay_in_bounds():
    assert backend("cpu") == "native"
    kernels, a = kernels_for(ones(1)), ones(1, 4, 3)
    with pytest.raises(RuntimeError, match="wrong shape"):
        kernels.mix_forward(ones(4, 3, 6), ones(2, 6), ones(3), None, None)
    with pytest.raises(RuntimeError, match="wrong type"):
        kernels.nt_xent(a, a.half(), 0.5, 0, 4, None, True)
    with pytest.raises(RuntimeError, match="outside the batch"):
        kernels.negative_lse(a, a, 0.5, 2, 3)
