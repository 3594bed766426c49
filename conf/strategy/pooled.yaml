_target_: strategies.aggregation.pooled.Pooled
