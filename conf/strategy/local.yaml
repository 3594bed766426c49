_target_: strategies.aggregation.local.Local
