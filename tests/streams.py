"""What holds for every stream."""

PER_TOKEN = ("token_ids", "logprobs", "sampler_logprobs", "weight_versions")


def assert_add_up(deltas, output):
    assert {delta.index for delta in deltas} == {sample.index for sample in output.outputs}
    for sample in output.outputs:
        own = [delta for delta in deltas if delta.index == sample.index]
        for name in PER_TOKEN:
            assert [value for delta in own for value in getattr(delta, name)] == getattr(sample, name)
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [sample.finish_reason]
        assert all(delta.token_ids for delta in own[:-1])
        if sample.text is None:
            assert {delta.text for delta in own} == {None}
        else:
            assert "".join(delta.text for delta in own) == sample.text
