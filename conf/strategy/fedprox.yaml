_target_: strategies.aggregation.fedprox.FedProx
proximal_mu: 0.01
