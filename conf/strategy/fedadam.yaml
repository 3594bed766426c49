_target_: flwr.serverapp.strategy.FedAdam
eta: 0.01 # Flower's 0.1 is for training from scratch
beta_1: 0.9
beta_2: 0.99
tau: 1.0e-3
_checkpoint_: [m_t, v_t]
_needs_: sum
