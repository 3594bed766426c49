_target_: fl_crypt.runtimes.simulation.Simulation
workers: null # clients that run at once; null chooses from cores, memory and GPUs
cpus_per_client: null
gpus_per_client: null
port: null # of the SuperLink; null takes a free one
