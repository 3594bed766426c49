_target_: strategies.aggregation.krum.Krum
num_malicious_nodes: null # the maximum that each round's reply count tolerates
_buffers_: median
