_target_: flwr_datasets.partitioner.DirichletPartitioner
alpha: 0.5
min_partition_size: 1
self_balancing: false
