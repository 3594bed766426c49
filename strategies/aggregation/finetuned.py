"""`strategy=finetuned`: local fine-tuning, the baseline for personalised models."""

import numpy as np
from pydantic import PositiveInt
from torch import nn

from fl_crypt.config.schema import PERSONALIZE_ALL_KEY, Config
from fl_crypt.methods.cohort import Cohort
from fl_crypt.methods.strategy import ServerRound, Strategy
from fl_crypt.modes import ClientMode
from fl_crypt.protocol.arrays import Weights
from fl_crypt.protocol.channel import Values
from fl_crypt.system.errors import InputError
from strategies.aggregation.local import train_personalized_models


class FineTuned(Strategy):
    """FedAvg, followed by rounds in which each client fine-tunes its own copy of the model.

    Args:
        config: The run's settings.
        local_rounds: How many of the last `federation.rounds` are local.
    """

    personal = True
    steps_on_device = True

    def __init__(self, config: Config, local_rounds: PositiveInt) -> None:
        self._global_round_count = config.federation.rounds - local_rounds
        if self._global_round_count < 0:
            raise InputError(
                f"strategy.local_rounds={local_rounds} is more than"
                f" federation.rounds={config.federation.rounds}"
            )
        self.first_personal_round = self._global_round_count + 1

    def check(self, config: Config, mode: ClientMode, models: nn.ModuleDict) -> None:
        keep_best = config.federation.keep_best
        if config.strategy.get(PERSONALIZE_ALL_KEY) and keep_best and self._global_round_count:
            raise InputError(
                "strategy=finetuned fine-tunes the clients' models from round"
                f" {self.first_personal_round}, but federation.keep_best={keep_best} can select an"
                " earlier round; set federation.keep_best=null and federation.patience=null"
            )

    def contribute_cohort(self, cohort: Cohort) -> Values:
        round_number = cohort.local_rounds[0].number
        is_global_round = self._is_global_round(round_number)
        # A resume with more rounds turns local rounds into global ones, which invalidates the
        # personalised model. A client that missed those global rounds detects it from its state.
        for local_round in cohort.local_rounds:
            last_tuned_round = local_round.state.get("last_tuned_round", round_number)
            if is_global_round or self._is_global_round(last_tuned_round):
                local_round.personal.clear()
        if is_global_round:
            return super().contribute_cohort(cohort)

        train_personalized_models(cohort)
        for local_round in cohort.local_rounds:
            local_round.state["last_tuned_round"] = round_number
        return {
            name: np.zeros((len(cohort.local_rounds), *field.shape), field.dtype)
            for name, field in self.channel(cohort.layout).up.items()
        }

    def step(self, server_round: ServerRound, total: Values) -> Weights:
        if self._is_global_round(server_round.number):
            return super().step(server_round, total)
        return server_round.weights

    def _is_global_round(self, round_number: int) -> bool:
        return round_number <= self._global_round_count
