_target_: clients.plain.PlainClient
