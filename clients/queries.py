"""The client's side of the hooks' queries about the final models."""

from flwr.app import RecordDict

from clients.context import ClientContext
from clients.model_cache import get_model_cache
from fl_crypt.attacks.robustness import measure_robustness
from fl_crypt.attacks.table import AttackCounts, Budget
from fl_crypt.modes import Question, load_mode
from fl_crypt.protocol.messages import ModeQuery
from fl_crypt.system.seeding import derive_seed


def answer_mode_query(client: ClientContext, content: RecordDict) -> ModeQuery:
    """Load the weights in `content`, and return the client mode's answer to its `ModeQuery`."""
    query = ModeQuery.from_records(content)
    model_cache = get_model_cache(client.run_context)
    model_cache.load_personalized_weights(client, content)
    question = Question(
        name=query.name,
        arguments=query.values,
        client=client.client_id,
        data=client.data,
        keystore=client.keystore,
        models=model_cache.models,
        hardware=model_cache.hardware,
    )
    return ModeQuery(name=query.name, values=load_mode(client.config).answer(question))


def attack_models(client: ClientContext, content: RecordDict) -> AttackCounts:
    """Load the weights in `content`, and run the attacks of its `Budget` on the test split."""
    budget = Budget.from_records(content)
    mode = load_mode(client.config)
    model_cache = get_model_cache(client.run_context)
    model_cache.load_personalized_weights(client, content)
    classifiers = {
        stage: mode.classifier(stage, model_cache.models, model_cache.hardware)
        for stage in model_cache.models
    }
    return measure_robustness(
        classifiers,
        client.data.test.select(slice(budget.examples)),
        len(client.data.classes),
        budget,
        model_cache.hardware,
        derive_seed(client.config.seed, "robustness", client.client_id),
    )
