"""The entry point for cohort tasks, which the in-process runtime calls instead of the ClientApp."""

import numpy as np
from flwr.app import RecordDict

from clients.cohort_evaluation import evaluate_cohort
from clients.cohort_training import CohortTrainer
from clients.context import ClientContext
from fl_crypt.protocol.cohorts import EvaluateResult, EvaluateTask, TrainResult, TrainTask
from fl_crypt.runtimes.grid import create_node_config


def run_cohort_task(task: TrainTask | EvaluateTask) -> TrainResult | EvaluateResult | None:
    """Return the result of `task`, or None for an evaluation that failed.

    The server repeats a failed evaluation with messages, whose replies name the clients at fault.
    """
    context = ClientContext(RecordDict(task.run_context.to_records()), create_node_config(0))
    with context.create_data_pins(is_starting=False).activate(), np.errstate(all="ignore"):
        if isinstance(task, TrainTask):
            return CohortTrainer(context, task).run()
        try:
            return evaluate_cohort(context, task)
        except Exception:
            return None
