_target_: flwr.serverapp.strategy.FedMedian
_buffers_: median
