"""The robustness table: its configuration, the clients' counts, and its rows in results.json.

This module must not import torch.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from fl_crypt.config.schema import Fraction
from fl_crypt.metrics.confidence_intervals import GroupSums
from fl_crypt.protocol.messages import JsonRecord
from fl_crypt.system.errors import InputError

# Threat models.
TRANSFER = "transfer"
WHITE_BOX = "white_box"

# Values of a row's `attack` that do not name a configurable attack.
GRADIENT = "gradient"  # the worst case over the white-box gradient attacks
WORST = "worst"  # the worst case over all attacks and threats
UNBOUNDED = "unbounded"  # PGD with epsilon 1, a test for gradient masking

AttackName = Literal["fgsm", "pgd", "apgd", "square"]
Threat = Literal["transfer", "white_box"]
Row = dict[str, Any]
Results = dict[str, Any]

# The keys of results.json whose values are lists of rows, each with a `model`.
ROW_KEYS = ("robustness", "extraction", "cost", "audit", "membership")
_DETECTOR_MODELS = {"vit", "ensemble"}

# Black-box attacks succeed on a few images that gradient attacks miss even without masking.
_MASKING_MARGIN = 0.02


class Budget(JsonRecord):
    """The configuration of a robustness evaluation: models, attacks, strengths and image count."""

    model_config = ConfigDict(extra="forbid")

    examples: PositiveInt = 256
    attacks: Annotated[tuple[AttackName, ...], Field(min_length=1)] = get_args(AttackName)
    epsilons: Annotated[tuple[Fraction, ...], Field(min_length=1)] = (0.03, 0.003, 8 / 255)
    threats: Annotated[tuple[Threat, ...], Field(min_length=1)] = get_args(Threat)
    models: tuple[str, ...] = ()  # empty selects all
    pgd_steps: PositiveInt = 40
    apgd_steps: PositiveInt = 100
    square_queries: PositiveInt = 5000

    @field_validator("attacks", "epsilons", "threats", "models")
    @classmethod
    def _remove_duplicates(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(values))  # a duplicate would be counted twice

    @field_validator("threats")
    @classmethod
    def _require_white_box(cls, threats: tuple[str, ...]) -> tuple[str, ...]:
        if WHITE_BOX not in threats:
            raise ValueError("white_box is required: transfer attacks alone overstate robustness")
        return threats

    def select_models(self, available_models: Sequence[str]) -> Sequence[str]:
        """Return the names of the models to attack.

        Raises:
            InputError: If `models` has a name that is not in `available_models`.
        """
        for name in self.models:
            if name not in available_models:
                raise InputError(f"models={name}: the run has only {', '.join(available_models)}")
        return self.models or available_models

    def get_step_count(self, attack_name: str) -> int:
        """Return the attack's number of steps, or for Square, of queries."""
        counts = {"pgd": self.pgd_steps, "apgd": self.apgd_steps, "square": self.square_queries}
        return counts.get(attack_name, 1)


class AttackKey(NamedTuple):
    """Identifies one row of the robustness table."""

    model: str
    attack: str
    epsilon: float
    threat: str


class AttackCounts(JsonRecord):
    """The outcome of the attacks on one client's images, or on all images.

    Attributes:
        examples: The number of images that were attacked.
        correct: For each key, the number of images that were still classified correctly.
        group_sums: One entry per entry of `correct` if images share groups (patients), else None.
    """

    examples: NonNegativeInt
    correct: list[tuple[AttackKey, NonNegativeInt]]
    group_sums: list[GroupSums] | None = None

    @model_validator(mode="after")
    def _validate_group_sums(self) -> Self:
        if self.group_sums is None:
            return self
        totals = [(sums.size, sums.successes) for sums in self.group_sums]
        if totals != [(self.examples, count) for _, count in self.correct]:
            raise ValueError("group_sums does not match examples and correct")
        if not all(sums.is_consistent() for sums in self.group_sums):
            raise ValueError("group_sums contains sums that no groups can have")
        return self

    def get_group_sums(self) -> dict[AttackKey, GroupSums]:
        """Return the sums of each key. Without `group_sums`, every image is its own group."""
        keys = [key for key, _ in self.correct]
        group_sums = self.group_sums or [
            GroupSums.from_independent(count, self.examples) for _, count in self.correct
        ]
        return dict(zip(keys, group_sums, strict=True))


def build_robustness_results(
    client_counts: Sequence[AttackCounts], budget: Budget, form: str
) -> Results:
    """Aggregate attack counts into the robustness fields of results.json.

    Args:
        client_counts: Counts on disjoint sets of images, which share no group.
        budget: The configuration with which they were measured.
        form: `short` for the hook at the end of a run, or `full` for `fl-crypt robustness`.

    Returns:
        `robustness` (the rows), `robustness_method` and `masked_gradients`.
    """
    example_count = sum(counts.examples for counts in client_counts)
    sums_by_key = defaultdict(list)
    for counts in client_counts:
        for key, sums in counts.get_group_sums().items():
            sums_by_key[key].append(sums)
    rows = []
    for key, client_sums in sums_by_key.items():
        total = GroupSums.merge(client_sums)
        rows.append(
            {
                **key._asdict(),
                "accuracy": total.successes / example_count,
                "examples": example_count,
                "interval": list(total.compute_interval()),
                **_get_strength_fields(key.attack, budget, form),
            }
        )
    method = {
        "form": form,
        **budget.model_dump(mode="json"),
        "examples": example_count,
        "models": get_model_names(rows),
    }
    return {
        "robustness": rows,
        "robustness_method": method,
        "masked_gradients": _detect_gradient_masking(rows),
    }


def get_model_names(rows: Sequence[Row]) -> list[str]:
    """Return the distinct models of `rows`, in order of first occurrence."""
    return list(dict.fromkeys(row["model"] for row in rows))


def get_robustness_rows(results: Results) -> list[Row]:
    """Return the robustness rows, each with `form` and `steps`.

    Format 1 stores those two fields once, in `robustness_method`.
    """
    rows: list[Row] = results.get("robustness", [])
    if all("form" in row for row in rows):
        return rows
    method = dict(results["robustness_method"])
    form = method.pop("form")
    budget = Budget(**method)
    return [row | _get_strength_fields(row["attack"], budget, form) for row in rows]


def merge_results(stored_results: Results, new_results: Results) -> Results:
    """Return `new_results`, extended by the stored rows of the models that it does not cover.

    The models keep their stored order, and neither argument is changed.
    """
    stored_results = stored_results | {"robustness": get_robustness_rows(stored_results)}
    merged = dict(new_results)
    for key in new_results.keys() & ROW_KEYS:
        stored_rows = stored_results.get(key, [])
        new_rows = new_results[key]
        replaced_models = get_model_names(new_rows)
        rows = [row for row in stored_rows if row["model"] not in replaced_models] + new_rows
        model_order = get_model_names(stored_rows + new_rows)
        merged[key] = [row for model in model_order for row in rows if row["model"] == model]
    if "robustness" in merged:
        merged["masked_gradients"] = _detect_gradient_masking(merged["robustness"])
    return merged


def remove_model_results(results: Results, model_names: Collection[str]) -> None:
    """Remove all attack and audit results that depend on `model_names`, in place."""
    results["robustness"] = get_robustness_rows(results)
    for key in ROW_KEYS:
        results[key] = [row for row in results.get(key, []) if row["model"] not in model_names]
        if not results[key]:
            del results[key]
    if not _DETECTOR_MODELS.isdisjoint(model_names):
        results.pop("detector", None)
    method = results.pop("robustness_method", {})
    results.pop("masked_gradients", None)
    if "robustness" in results:
        remaining_models = [model for model in method["models"] if model not in model_names]
        results["robustness_method"] = method | {"models": remaining_models}
        results["masked_gradients"] = _detect_gradient_masking(results["robustness"])


def _get_strength_fields(attack_name: str, budget: Budget, form: str) -> Row:
    step_count = budget.get_step_count(attack_name) if attack_name in budget.attacks else None
    return {"form": form, "steps": step_count}


def _detect_gradient_masking(rows: list[Row]) -> list[str]:
    """Return a message for each sign of gradient masking (Athalye et al. 2018) in `rows`."""
    accuracies = {(row["model"], row["attack"], row["epsilon"]): row["accuracy"] for row in rows}
    messages = []
    for (model, attack, epsilon), accuracy in accuracies.items():
        if attack == UNBOUNDED and accuracy > _MASKING_MARGIN:
            messages.append(f"{model}: {accuracy:.0%} of images are robust to an unbounded attack")
        if attack == GRADIENT:
            accuracy_drop = accuracy - accuracies[model, WORST, epsilon]
            if accuracy_drop > _MASKING_MARGIN:
                messages.append(
                    f"{model}: at epsilon {epsilon:.3g}, black-box attacks succeed on"
                    f" {accuracy_drop:.0%} of images on which white-box attacks fail"
                )
    return messages
