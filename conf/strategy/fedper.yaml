_target_: strategies.aggregation.fedper.FedPer
_personalize_all_: true # every client trains in the round that creates the personalised models
