_target_: flwr.serverapp.strategy.FedTrimmedAvg
beta: 0.25 # the fraction trimmed at each end, rounded down to whole clients
_buffers_: median
