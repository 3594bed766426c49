"""Runs on the in-process Grid in which a test observes or replaces each client reply."""

from flwr.app import Error, Message

from clients.app import app
from fl_crypt.jobs.compose import compose_config
from fl_crypt.jobs.run import apply_resume_overrides
from fl_crypt.protocol.channel import UPDATE_RECORD, pack_values, unpack_values
from fl_crypt.runs.directory import RunDirectory
from fl_crypt.runtimes.grid import InProcessGrid
from strategies.server.run import run_server


def run_with_tampering(
    runner,
    *overrides,
    tamper=lambda client_id, request, reply: reply,
    grid=InProcessGrid,
    resume_directory=None,
    piggyback_evaluation=False,
    resume_overrides=(),
):
    """Execute or resume a run whose replies pass through `tamper`, and return its results.

    Args:
        runner: The `TinyRunner` that provides the directories.
        overrides: Extra overrides for a new run.
        tamper: Maps the client id, the request and the reply to the reply that the server gets.
        grid: The Grid class.
        resume_directory: The run to resume. None starts a new run.
        piggyback_evaluation: Whether evaluation shares the next round's train request, as in a
            deployment.
        resume_overrides: The overrides for resuming.
    """
    if resume_directory:
        stored_config = RunDirectory(resume_directory).read_config()
        config = apply_resume_overrides(stored_config, resume_overrides)
    else:
        config = compose_config(runner.build_overrides(*overrides))

    def tampering_app(request, context):
        return tamper(context.node_config["partition-id"], request, app(request, context))

    return run_server(
        grid(tampering_app, config.federation.clients),
        config,
        directory_exists=bool(resume_directory),
        piggyback_evaluation=piggyback_evaluation,
    )


def drop_replies(client_ids, predicate):
    """Return a `tamper` that makes `client_ids` fail each request that meets `predicate`."""

    def tamper(client_id, request, reply):
        is_dropped = client_id in client_ids and predicate(request)
        return Message(Error(0, "dropped"), reply_to=request) if is_dropped else reply

    return tamper


def is_train_request(request):
    return request.metadata.message_type == "train"


def read_model_update(reply):
    return unpack_values(reply.content, UPDATE_RECORD)


def replace_model_update(reply, **values):
    reply.content.update(pack_values(UPDATE_RECORD, read_model_update(reply) | values))
