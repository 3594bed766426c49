"""Client modes, hooks and strategies as a user would write them, for tests to select."""

import itertools
import os
import time
from dataclasses import replace
from pathlib import Path

from clients.plain import PlainClient
from fl_crypt.methods.strategy import Strategy
from strategies.aggregation.local import Local
from strategies.hooks import Hook


class CrashingMode(PlainClient):
    def train(self, local_round):
        raise ArithmeticError(f"client {local_round.client} crashed")


class SleepingMode(PlainClient):
    """From `round_number` on, `client` writes its pid to `pid_path` and sleeps for `seconds`."""

    def __init__(
        self, config, pid_path: str, client: int = 0, round_number: int = 1, seconds: float = 600
    ):
        super().__init__(config)
        self.pid_path = Path(pid_path)
        self.client_id = client
        self.round_number = round_number
        self.seconds = seconds

    def train(self, local_round):
        if local_round.client == self.client_id and local_round.number >= self.round_number:
            self.pid_path.write_text(str(os.getpid()))
            time.sleep(self.seconds)
        return super().train(local_round)


class FailingHook(Hook):
    def run(self, server):
        raise LookupError("the hook failed")


class CountingHook(Hook):
    def run(self, server):
        parameters = server.models.parameters()
        server.results["parameters"] = sum(parameter.numel() for parameter in parameters)


class NoOpMode(PlainClient):
    def train(self, local_round):
        return 0.0


class StatefulMode(PlainClient):
    """Its loss is 100 times this instance's earlier `train` calls, plus this client's."""

    def __init__(self, config):
        super().__init__(config)
        self.call_count = 0

    def train(self, local_round):
        client_call_count = local_round.state.get("turns", 0)
        loss = 100.0 * self.call_count + client_call_count
        self.call_count += 1
        local_round.state["turns"] = client_call_count + 1
        return loss

    def answer(self, question):
        return {"twice": 2 * question.arguments["number"], "images": len(question.data.test)}


class QueryingHook(Hook):
    def run(self, server):
        answers = server.ask_mode("double", {0: {"number": 1}, 1: {"number": 2}})
        server.results["settings"] = list(answers.values())
        server.results["metrics"] = list(answers.values())


class LabelFlippingMode(PlainClient):
    """Trains on labels that are shifted by one class."""

    def train(self, local_round):
        flipped_data = replace(local_round.data, labels=(local_round.data.labels + 1) % 10)
        return super().train(replace(local_round, data=flipped_data))


class OptedInMode(PlainClient):
    supports_head_start = True
    supports_pooling = True

    def train(self, local_round):
        return super().train(local_round)


class OverriddenOptedInMode(OptedInMode):
    def train(self, local_round):
        return super().train(local_round)


class AnsweringMode(PlainClient):
    def answer(self, question):
        return {}


class CustomStepStrategy(Strategy):
    def step(self, server_round, total):
        return super().step(server_round, total)


class OptedInStrategy(CustomStepStrategy):
    supports_head_start = True


class CustomLocalStrategy(Local):
    pass


class OptedOutStrategy(Strategy):
    supports_head_start = False


class FixedSizePartitioner:
    """Gives the clients consecutive images, in the numbers that `sizes` lists."""

    def __init__(self, sizes: list[int]):
        self._offsets = [0, *itertools.accumulate(sizes)]

    def load_partition(self, client_id):
        return self.dataset.select(range(*self._offsets[client_id : client_id + 2]))
