_target_: strategies.aggregation.scaffold.Scaffold
server_learning_rate: 1.0
_name_: SCAFFOLD
