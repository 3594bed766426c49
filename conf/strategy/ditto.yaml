_target_: strategies.aggregation.ditto.Ditto
pull: 1.0 # the paper's lambda
_personalize_all_: true # every client trains in the round that creates the personalised models
