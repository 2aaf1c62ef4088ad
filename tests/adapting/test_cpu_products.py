"""Products through oneDNN, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from trainer.models.cpu_products import OneDnnProducts

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@given(sizes=st.tuples(*[st.integers(1, 9)] * 4), has_bias=st.booleans(), is_transposed=st.booleans())
def test_a_linear_layer_of_any_layout(sizes, has_bias, is_transposed):
    torch.manual_seed(0)
    rows, weight = torch.randn(sizes[:3]), torch.randn(sizes[2:]).T
    rows = rows.transpose(0, 1) if is_transposed else rows
    given = [rows, weight, torch.randn(2 * sizes[3])[::2]][: 2 + has_bias]
    with OneDnnProducts():
        ours = F.linear(*given)
    torch.testing.assert_close(ours, F.linear(*(own.double() for own in given)).float())


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.7}, {"is_causal": True}, {"attn_mask": torch.eye(9).bool(), "dropout_p": 0.0}]
)
def test_attention_keeps_its_scale_and_masks(options):
    parts = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    with OneDnnProducts():
        ours = F.scaled_dot_product_attention(*parts, **options)
    exact = F.scaled_dot_product_attention(*parts.double(), **options)
    assert (ours - exact).norm() < 0.02 * exact.norm()
