"""The Flower baseline: the job as Flower's PyTorch examples write it.

It has the built-in FedAvg, a new model and DataLoader for each message, per-image transforms, and
weights as a state dict. It imports nothing from fl-crypt. Do not start it directly: the launcher
disables the external network calls that Flower and Ray make by default.
"""

from typing import Any

import datasets
import timm
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from torch.utils.data import DataLoader

from baselines.common import (
    BATCH_SIZE,
    MOMENTUM,
    create_image_transform,
    create_initial_model,
    get_job_directory,
    load_job,
    record_metrics,
)

client_app = ClientApp()
server_app = ServerApp()


def create_loader(split_name: str, context: Context, model: Any) -> DataLoader:
    transform = create_image_transform(model.pretrained_cfg)
    client_id = context.node_config["partition-id"]
    shard = datasets.load_from_disk(str(get_job_directory() / f"{split_name}-{client_id}"))
    shard = shard.with_transform(lambda rows: rows | {"img": list(map(transform, rows["img"]))})
    return DataLoader(shard, batch_size=BATCH_SIZE, shuffle=split_name == "train")


def load_model(message: Message) -> torch.nn.Module:
    job = load_job()
    model = timm.create_model(job["model"], num_classes=job["class_count"])
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model.to(job["device"])


def move_to_device(batch: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return [batch[column].to(load_job()["device"]) for column in ("img", "label")]


def create_autocast() -> torch.autocast:
    job = load_job()
    return torch.autocast(job["device"], torch.bfloat16, enabled=job["autocast"])


@client_app.train()
def train(message: Message, context: Context) -> Message:
    model = load_model(message).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=load_job()["lr"], momentum=MOMENTUM)
    loss_sum = 0.0
    example_count = 0
    for images, labels in map(move_to_device, create_loader("train", context, model)):
        optimizer.zero_grad()
        with create_autocast():
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        loss_sum += loss.item() * len(labels)
        example_count += len(labels)
    metrics = MetricRecord({"loss": loss_sum / example_count, "num-examples": example_count})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client_app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    totals = {"accuracy": 0.0, "loss": 0.0}
    example_count = 0
    if load_job()["example_counts"]["test"][int(context.node_config["partition-id"])]:
        model = load_model(message).eval()
        with torch.no_grad(), create_autocast():
            for images, labels in map(move_to_device, create_loader("test", context, model)):
                logits = model(images)
                totals["accuracy"] += int((logits.argmax(1) == labels).sum())
                totals["loss"] += F.cross_entropy(logits, labels, reduction="sum").item()
                example_count += len(labels)
    means = {name: total / max(example_count, 1) for name, total in totals.items()}
    metrics = MetricRecord({**means, "num-examples": example_count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def aggregate_metrics(replies: list[RecordDict], weight_key: str) -> MetricRecord:
    """Require every client's reply. Flower would skip a failed client, and so do less work."""
    client_count = load_job()["client_count"]
    if len(replies) < client_count:
        raise RuntimeError(f"only {len(replies)} of {client_count} clients replied")
    return aggregate_metricrecords(replies, weight_key)


def aggregate_and_record_metrics(replies: list[RecordDict], weight_key: str) -> MetricRecord:
    metrics: Any = aggregate_metrics(replies, weight_key)
    record_metrics(metrics["accuracy"], metrics["loss"])
    return MetricRecord(metrics)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    job = load_job()
    strategy = FedAvg(
        min_train_nodes=job["client_count"],
        min_evaluate_nodes=job["client_count"],
        min_available_nodes=job["client_count"],
        train_metrics_aggr_fn=aggregate_metrics,
        evaluate_metrics_aggr_fn=aggregate_and_record_metrics,
    )
    weights = ArrayRecord(create_initial_model().state_dict())
    strategy.start(grid, weights, num_rounds=job["round_count"], train_config=ConfigRecord())


def main() -> None:
    """Run the job with `run_simulation`, which starts faster than `flwr run`."""
    from flwr.simulation import run_simulation

    # Imported by name, so that Ray's workers import the module too and keep `load_job`'s cache.
    from baselines import flower

    job = load_job()
    backend_config: Any = {
        "client_resources": {
            "num_cpus": max(1, job["core_count"] // job["client_count"]),  # uses every core
            "num_gpus": 0.1 if job["device"] == "cuda" else 0,  # up to 10 clients share the GPU
        },
        "init_args": {"num_cpus": job["core_count"]},
    }
    run_simulation(
        flower.server_app, flower.client_app, job["client_count"], backend_config=backend_config
    )


if __name__ == "__main__":
    main()
