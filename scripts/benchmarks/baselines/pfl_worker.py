"""The entry point of a pfl worker. It lets several workers share one GPU.

When it is imported under torchrun, pfl selects NCCL and one GPU for each worker. NCCL rejects
workers on the same GPU, so they reduce through gloo instead, as they do on the CPU.
"""

from unittest.mock import patch

import torch

if __name__ == "__main__":
    init_process_group = torch.distributed.init_process_group
    with (
        patch("torch.distributed.init_process_group", lambda backend: init_process_group("gloo")),
        patch("torch.cuda.set_device"),
    ):
        from baselines import pfl

    pfl.main()
