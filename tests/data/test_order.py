import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from data_shards.order import BLOCK, WINDOW_BLOCKS, rows_at, step_positions
from data_shards.randomness import Draws, _splitmix64

seeds = st.integers(-(2**63), 2**64)


@given(count=st.integers(1, 40_000), seed=seeds, number=st.integers(0, 10**9))
def test_every_pass_holds_every_row_once(count, seed, number):
    rows = rows_at(number * count + np.arange(count), count, seed, "source")
    assert np.array_equal(np.sort(rows), np.arange(count))


@given(step=st.integers(0, 10**9), batch_size=st.integers(1, 70), world_size=st.integers(1, 9))
def test_ranks_share_out_the_global_batch(step, batch_size, world_size):
    whole = step_positions(step, batch_size)
    for rank in range(world_size):
        assert np.array_equal(step_positions(step, batch_size, rank, world_size), whole[rank::world_size])


def test_the_order_differs_by_pass_seed_and_stream():
    first = np.arange(100)
    keys = [(first, 0, "source"), (first + 100, 0, "source"), (first, 1, "source"), (first, 0, "target")]
    assert len({tuple(rows_at(positions, 100, seed, name)) for positions, seed, name in keys}) == 4


def test_a_large_set_is_read_a_few_runs_at_a_time_yet_batches_are_spread():
    rows = rows_at(np.arange(10_000), 600_000, 0, "source")
    assert len(np.unique(rows // BLOCK)) <= WINDOW_BLOCKS + 1
    assert len(np.unique(rows[:64] // BLOCK)) > 32 and np.ptp(rows[:64]) > 400_000


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert _splitmix64(np.uint64(1234567), np.arange(3)).tolist() == published


def test_draws_are_uniform_and_independent():
    draws = Draws((0, "source"), np.arange(20_001))
    a, b = draws.uniform("a", 2).T
    columns = [a[1:], a[:-1], b[1:], draws.uniform("b", 1)[1:, 0], draws.within("view").uniform("a", 1)[1:, 0]]
    assert all(stats.kstest(column, "uniform").pvalue > 0.001 for column in columns)
    assert np.abs(np.corrcoef(columns) - np.eye(5)).max() < 0.03
