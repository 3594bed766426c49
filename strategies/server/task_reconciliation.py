"""Merging the tasks that the clients report into the one that they all train on."""

from collections.abc import Sequence

from fl_crypt.data.dataset import sort_class_names, validate_class_count
from fl_crypt.protocol.messages import ClientInfo, Task
from fl_crypt.system.errors import InputError


def reconcile_tasks(clients: Sequence[ClientInfo]) -> list[ClientInfo]:
    """Return copies of `clients` that share one task, with their label counts remapped to it.

    If the sites' class lists differ, the task has their sorted union. Its pixel range covers those
    of all sites.

    Args:
        clients: The handshake replies, sorted by client id.

    Raises:
        InputError: If the ids are not consecutive, or the image shapes differ.
    """
    client_ids = [client.client_id for client in clients]
    if client_ids != list(range(len(clients))):
        raise InputError(f"partition-id must count from 0 to {len(clients) - 1}; got {client_ids}")
    task = _merge_tasks([client.task for client in clients])
    return [_replace_task(client, task) for client in clients]


def _merge_tasks(tasks: Sequence[Task]) -> Task:
    image_shape = tasks[0].image_shape
    for client_id, task in enumerate(tasks):
        if task.image_shape != image_shape:
            raise InputError(
                f"client {client_id} has image_shape {task.image_shape}, client 0 {image_shape}"
            )
    classes = tasks[0].classes
    if any(task.classes != classes for task in tasks):
        classes = sort_class_names(name for task in tasks for name in task.classes)
    validate_class_count(classes)
    pixel_limits = [limit for task in tasks for limit in task.pixel_range or ()]
    return Task(
        classes=classes,
        image_shape=image_shape,
        scored_split="test" if all(task.scored_split == "test" for task in tasks) else "validation",
        pixel_range=(min(pixel_limits), max(pixel_limits)) if pixel_limits else None,
    )


def _replace_task(client: ClientInfo, task: Task) -> ClientInfo:
    label_counts = client.label_counts
    if label_counts:
        count_by_class = dict(zip(client.task.classes, label_counts, strict=True))
        label_counts = tuple(count_by_class.get(name, 0) for name in task.classes)
    return client.model_copy(update={"task": task, "label_counts": label_counts})
