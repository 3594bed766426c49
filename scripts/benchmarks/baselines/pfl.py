"""The pfl baseline: the job in Apple's pfl, tuned for speed.

It reads preprocessed tensors, which it keeps on the device, trains the clients that fl-crypt
samples, divides clients and test images evenly among the workers, and never evaluates on training
data. `pfl_worker` is its entry point.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import all_reduce_metrics, pytorch_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from baselines.common import (
    LORA_FILE,
    create_initial_model,
    get_job_directory,
    load_job,
    record_metrics,
)


class LoraLinear(torch.nn.Module):
    """A linear layer with a low-rank adapter, whose scaled down projection is frozen."""

    def __init__(self, base: Any, down: torch.Tensor) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Parameter(down, requires_grad=False)
        self.up = torch.nn.Parameter(torch.zeros(base.out_features, len(down)))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base(inputs) + F.linear(F.linear(inputs, self.down), self.up)


class PflClassifier(torch.nn.Module):
    """The model, with the `loss` and `metrics` methods that pfl requires."""

    def __init__(self) -> None:
        super().__init__()
        self.model = create_initial_model()
        self._input_size = tuple(self.model.pretrained_cfg["input_size"][1:])
        if load_job()["train"]["mode"] == "lora":
            self.model.requires_grad_(False).head.requires_grad_(True)
            for name, down in torch.load(get_job_directory() / LORA_FILE).items():
                self.model.set_submodule(name, LoraLinear(self.model.get_submodule(name), down))
        if load_job()["is_compiled"]:
            for block in self.model.blocks:
                block.compile(dynamic=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.shape[2:] != self._input_size:
            images = F.interpolate(images, self._input_size, mode="bicubic", antialias=True)
        return self.model(images)

    def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self(images), labels.long())

    @torch.no_grad()
    def metrics(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, Weighted]:
        logits = self(images)
        correct = (logits.argmax(1) == labels).sum().item()
        loss = F.cross_entropy(logits, labels.long(), reduction="sum").item()
        return {"accuracy": Weighted(correct, len(labels)), "loss": Weighted(loss, len(labels))}


class ReplayedSampler:
    """Returns `client_ids` in order, and then repeats them, because pfl samples ahead."""

    def __init__(self, client_ids: list[int]) -> None:
        self._client_ids = client_ids
        self._index = -1

    def __call__(self) -> int:
        self._index += 1
        return self._client_ids[self._index % len(self._client_ids)]


class FedAvgWithoutLocalEvaluation(FederatedAveraging):
    """Regardless of its settings, pfl evaluates on each client's training data twice in round 1."""

    def get_next_central_contexts(self, *arguments: Any) -> Any:
        contexts, model, metrics = super().get_next_central_contexts(*arguments)
        if contexts:
            contexts = tuple(replace(context, do_evaluation=False) for context in contexts)
        return contexts, model, metrics


class EvaluationCallback(TrainingProcessCallback):
    """Evaluates after a round. pfl's own callback evaluates before the first round instead."""

    def __init__(self) -> None:
        self._test_partition = Dataset(load_tensors("test")).get_worker_partition()

    def after_central_iteration(self, _: Metrics, model: Any, *, central_iteration: int) -> Any:
        job = load_job()
        if job["evaluate_every_round"] or central_iteration + 1 == job["round_count"]:
            parameters = NNEvalHyperParams(local_batch_size=job["evaluation_batch_size"])
            model.pytorch_model.eval()
            with torch.compiler.set_stance("force_eager") if job["is_compiled"] else nullcontext():
                local_metrics = model.evaluate(self._test_partition, eval_params=parameters)
            model.pytorch_model.train()
            means = all_reduce_metrics(local_metrics).to_simple_dict(to_lowercase=True)
            if pytorch_ops.distributed.global_rank == 0:
                record_metrics(means["accuracy"], means["loss"])
        return False, Metrics()


@cache
def load_tensors(name: str) -> tuple[torch.Tensor, ...]:
    """Return a split's images and labels on the device. On the CPU, they are memory-mapped."""
    paths = [get_job_directory() / f"{name}-{part}.npy" for part in ("images", "labels")]
    device = pytorch_ops.get_default_device()
    return tuple(torch.from_numpy(np.load(path, mmap_mode="c")).to(device) for path in paths)


def load_shuffled_shard(start_rows: list[int], client_id: int) -> Dataset:
    images, labels = load_tensors("train")
    start, end = start_rows[client_id : client_id + 2]
    rows = start + torch.randperm(end - start, device=labels.device)
    return Dataset((images[rows], labels[rows]), user_id=str(client_id))


def main() -> None:
    job = load_job()
    np.random.seed(0)  # all workers must draw the same seeds
    torch.manual_seed(pytorch_ops.distributed.global_rank)
    example_counts = job["example_counts"]["train"]
    clients = FederatedDataset(
        partial(load_shuffled_shard, [0, *accumulate(example_counts)]),
        ReplayedSampler(list(chain.from_iterable(job["sampled_clients"]))),
        dict(enumerate(example_counts)),
    )
    classifier = PflClassifier().to(pytorch_ops.get_default_device())
    momentum = job["train"]["momentum"]
    model = PyTorchModel(
        classifier,
        local_optimizer_create=partial(torch.optim.SGD, momentum=momentum, fused=True),
        central_optimizer=torch.optim.SGD(classifier.parameters(), lr=1.0),
        amp_dtype=torch.bfloat16 if job["autocast"] else None,
    )
    FedAvgWithoutLocalEvaluation().run(
        NNAlgorithmParams(
            central_num_iterations=job["round_count"],
            evaluation_frequency=1,
            train_cohort_size=len(job["sampled_clients"][0]),
            val_cohort_size=None,
        ),
        SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=job["lr"],
            local_batch_size=job["train"]["batch_size"],
        ),
        callbacks=[EvaluationCallback()],
        send_metrics_to_platform=False,
    )
