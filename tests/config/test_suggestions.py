import pytest

from fl_crypt.config.suggestions import UnknownKeyError
from fl_crypt.jobs.compose import compose_config


@pytest.mark.parametrize(
    ("override", "suggestion"),
    [
        ("federation.round=2", "did you mean federation.rounds?"),
        ("lr=0.1", "did you mean train.lr?"),
        ("learning_rate=0.1", "did you mean train.lr?"),
        ("train.rounds=2", "did you mean federation.rounds?"),
        ("+train.epoch=2", "did you mean train.epochs?"),
        ("partiton=iid", "did you mean partition?"),
        ("epsilon=3", "did you mean privacy.epsilon, which comes with privacy=dp_sgd?"),
        ("partition.alpha=0.1", "it needs partition=dirichlet"),
        ("xyzzy=1", "`fl-crypt run --cfg job` lists the keys"),
    ],
)
def test_unknown_key_error_suggests_similar_key(override, suggestion):
    with pytest.raises(UnknownKeyError) as raised:
        compose_config([override])
    assert suggestion in str(raised.value)
