import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fl_crypt.data.partitioning import partition_test_indices


@given(
    seed=st.integers(0, 2**32),
    client_count=st.integers(1, 20),
    class_count=st.integers(1, 6),
    image_count=st.integers(0, 200),
)
def test_partition_test_indices_is_proportional_to_within_one_image(
    seed, client_count, class_count, image_count
):
    rng = np.random.default_rng(seed)
    train_counts = rng.integers(0, 5, (client_count, class_count))
    train_counts[:, 0] += 1
    labels = rng.integers(class_count, size=image_count)

    partition = partition_test_indices(labels, train_counts, rng)

    assert sorted(np.concatenate(partition)) == list(range(image_count))
    for label in np.flatnonzero(train_counts.any(axis=0)):
        client_fractions = train_counts[:, label] / train_counts[:, label].sum()
        expected_counts = client_fractions * (labels == label).sum()
        actual_counts = [(labels[indices] == label).sum() for indices in partition]
        assert np.abs(actual_counts - expected_counts).max() < 1
