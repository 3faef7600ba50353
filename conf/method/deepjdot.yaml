_target_: mada.objective.deepjdot.DeepJdot
feature_weight: 0.0003
label_weight: 0.02
warmup: 0.1
ramp: 0.2
