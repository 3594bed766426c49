_target_: strategies.aggregation.fednova.FedNova
