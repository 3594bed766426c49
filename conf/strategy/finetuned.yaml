_target_: strategies.aggregation.finetuned.FineTuned
local_rounds: 1 # the last of federation.rounds
_name_: Fine-tuned
_personalize_all_: true # every client trains in the round that creates the personalised models
