from hypothesis import given
from hypothesis import strategies as st

from rollout.weight_sync.replica_state import TORN, ReplicaState

EPOCH = st.integers(0, 5)
TRANSITIONS = st.one_of(
    st.tuples(st.just("updated"), st.integers(), EPOCH),
    st.tuples(st.just("heard_of"), EPOCH),
    st.tuples(st.just("slept"), st.booleans()),
    st.sampled_from([("lost_weights", TORN), ("woken",)]),
)


@given(st.lists(TRANSITIONS, max_size=12))
def test_a_replica_serves_only_the_latest_update_and_only_an_update_gives_it_weights(transitions):
    state = ReplicaState()
    for name, *arguments in transitions:
        before, state = state, getattr(state, name)(*arguments)
        assert not state.serving or state.epoch == state.latest_epoch
        assert state.latest_epoch >= before.latest_epoch
        assert name == "updated" or (state.has_weights <= before.has_weights and state.version == before.version)
        assert name in ("slept", "woken") or state.asleep == before.asleep
