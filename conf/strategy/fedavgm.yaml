_target_: flwr.serverapp.strategy.FedAvgM
server_learning_rate: 1.0
server_momentum: 0.5
_checkpoint_: [momentum_vector]
_needs_: sum
