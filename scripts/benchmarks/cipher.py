"""The cost of block-wise encryption and of key rotation, for ViT-B with random weights.

python scripts/benchmarks/cipher.py
"""

from functools import partial
from tempfile import TemporaryDirectory

import timm
import torch
from harness import create_parser, time_call

import fl_crypt
from fl_crypt.models.profiling import measure_median_seconds
from fl_crypt.reporting.console import print_table

CLIENT_COUNT = 10
PATCH_SIZE = 16


@torch.no_grad()
def benchmark_inference() -> None:
    model = timm.create_model("vit_base_patch16_224").eval()
    key = fl_crypt.Key.generate()
    encrypted_model = fl_crypt.encrypt_model(model, key)
    rows = []
    for batch_size in (1, 8):
        images = torch.randn(batch_size, 3, 224, 224)
        encrypt = partial(fl_crypt.encrypt_images, images, key, PATCH_SIZE)
        calls = (encrypt, partial(model, images), partial(encrypted_model, encrypt()))
        seconds = [measure_median_seconds(call) / batch_size for call in calls]
        milliseconds = [f"{1e3 * value:.1f}" for value in seconds]
        rows.append([batch_size, *milliseconds, f"{seconds[0] / seconds[1]:.1%}"])
    headers = ["batch", "encrypt, ms", "plaintext, ms", "encrypted, ms", "encrypt / plaintext"]
    print_table(headers, rows)


def benchmark_rotation() -> None:
    with TemporaryDirectory() as directory:
        run_directory = f"{directory}/run"
        fl_crypt.run(
            [
                "model=vit_base",
                "model.pretrained=false",
                "model.image_size=224",
                "federation.rounds=1",
                f"federation.clients={CLIENT_COUNT}",
                "federation.fraction=0.1",
                f"data.train_size={CLIENT_COUNT}",
                "data.test_size=1",
                f"output_dir={run_directory}",
                f"keystore={directory}/keys",
            ]
        )
        rows = []
        for client_id, rotated_count in ((0, 1), (None, CLIENT_COUNT)):
            timing = time_call(partial(fl_crypt.rotate, run_directory, client_id))
            rows.append([rotated_count, f"{timing.seconds:.2f}"])
    print_table(["clients rotated", "seconds"], rows)


def main() -> None:
    create_parser(__doc__).parse_args()
    benchmark_inference()
    benchmark_rotation()


if __name__ == "__main__":
    main()
