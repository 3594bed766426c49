_target_: clients.noisy.NoisyClient
ids: [0] # these send the global weights plus Gaussian noise
scale: 1.0
