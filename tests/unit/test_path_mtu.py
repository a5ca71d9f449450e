import random

from hypothesis import given
from hypothesis import strategies as st

from anycastd.core.path_mtu import LEAST, PathMtu


def run(path, ticks, ceiling, carries, arrives=lambda: True):
    """Returns how many probes that took."""
    sent = 0
    for _ in range(ticks):
        for size in path.tick(ceiling):
            sent += 1
            if size <= carries and arrives():
                path.answered(size)
    return sent


@given(st.integers(576, 65535), st.lists(st.integers(LEAST, 66000), min_size=1, max_size=4))
def test_it_follows_the_way_to_the_byte(ceiling, widths):
    path = PathMtu()
    for width in widths:
        run(path, 30, ceiling, width)
        assert path.narrow == (width if width < ceiling else None)
        assert path.drops_full_size == (width < ceiling)


def test_a_sound_way_costs_one_probe_in_four_ticks():
    assert run(PathMtu(), 400, 1500, 1500) == 100


def test_loss_is_not_taken_for_a_narrow_way():
    path, dice = PathMtu(), random.Random(1)
    for _ in range(20_000):
        run(path, 1, 1500, 1500, lambda: dice.random() > 0.05)
        assert path.narrow is None
