"""The server's internals. Extensions use `strategies.hooks` and `strategies.state` instead.

One round passes through these modules:

1. `round_loop` takes the round's clients from `sampling`, and creates the request handlers.
2. `requests` builds one message for each client from those handlers.
3. `client_manager` sends the messages, and yields the replies in order of client id.
4. `aggregators`, or `secure_aggregation`, adds up the values of each valid reply.
5. `round_loop` passes the sum to the strategy's `step`, and commits the new weights.
6. `evaluation` has the clients evaluate those weights, and tracks the best round.

`run` is the entry point: it calls `validation`, then the round loop of each stage, then the hooks.
"""
