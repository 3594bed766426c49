_target_: strategies.hooks.encryption.EncryptPerClient
kind: orthogonal
control_size: 50 # test images per client for the no-key and wrong-key baselines
