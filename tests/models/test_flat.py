import torch

from fl_crypt.models.flat import flatten_state, load_flat_state


def test_mean_of_flat_buffers_gives_pooled_batch_norm_statistics():
    shards = [torch.randn(5000, 3) + 4, 2 * torch.randn(5000, 3)]
    client_buffers = []
    for shard in shards:
        batch_norm = torch.nn.BatchNorm1d(3, momentum=None)
        batch_norm(shard)
        parameters, buffers = flatten_state(batch_norm)
        client_buffers.append(buffers)

    load_flat_state(batch_norm, parameters, sum(client_buffers) / 2)

    torch.testing.assert_close(batch_norm.running_var, torch.cat(shards).var(0), rtol=1e-3, atol=0)
    assert batch_norm.num_batches_tracked == 1
