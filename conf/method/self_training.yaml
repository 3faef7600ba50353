_target_: mada.objective.self_training.SelfTraining
weight: 1.0
threshold: 0.9
rebalance: 0.8
centre: auto  # as for mada
warmup: 0.1
ramp: 0.2
