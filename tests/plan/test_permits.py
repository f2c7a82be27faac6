from hypothesis import given
from hypothesis import strategies as st

from mrtree.plan.limits import PermitRequest, Permits


@given(st.integers(1, 5), st.randoms(use_true_random=True))
def test_the_window_is_never_exceeded_and_never_left_short(limit, chance):
    permits, waiting, held = Permits(), [], {}
    for ticket in range(200):
        worker, event = chance.randrange(3), chance.random()
        if event < 0.55:
            waiting.append((worker, ticket))
            grants = permits.request((worker, ticket), PermitRequest("calls", limit), 0)
        elif event < 0.95 and held:
            del held[holder := chance.choice(list(held))]
            grants = permits.release(holder, 0)
        else:
            waiting = [it for it in waiting if it[0] != worker]
            held = {it: slot for it, slot in held.items() if it[0] != worker}
            grants = permits.forget(worker, 0)
        for holder, grant in grants:
            assert holder == waiting.pop(0)
            held[holder] = grant.slot
        assert len(set(held.values())) == len(held) and set(held.values()) <= set(range(1, limit + 1))
        assert len(held) == limit or not waiting


def test_a_rate_spaces_calls_and_saves_up_nothing():
    permits, request = Permits(), PermitRequest("calls", None, (("calls", 0.5),))
    waits = [permits.request((0, at), request, now)[0][1].wait for at, now in enumerate([0, 0, 0, 9, 9])]
    assert waits == [0, 0.5, 1, 0, 0.5]
