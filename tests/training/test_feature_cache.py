import numpy as np
import torch

from fl_crypt.training.feature_cache import CachedOutputs, DiskCache


def test_cached_outputs_recomputes_only_the_rows_beyond_the_size_limit():
    computed_indices = []

    def compute_batch(indices):
        computed_indices.extend(indices)
        return torch.from_numpy(indices)[:, None].expand(-1, 50).half()

    def open_outputs():
        cache = DiskCache("test", max_entry_bytes=1200, max_total_bytes=1e6)  # 12 rows
        return CachedOutputs(cache, "test", compute_batch, example_count=40, batch_size=4)

    open_outputs()
    computed_indices.clear()

    rows = open_outputs()(np.array([30, 2, 11, 12]), torch.device("cpu"))

    assert rows[:, 0].tolist() == [30, 2, 11, 12]
    assert computed_indices == [30, 12]
