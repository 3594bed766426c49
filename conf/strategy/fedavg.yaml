_target_: strategies.aggregation.fedavg.FedAvg
