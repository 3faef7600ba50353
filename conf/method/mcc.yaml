_target_: mada.objective.mcc.Mcc
weight: 1.0
temperature: 2.5
warmup: 0.1
ramp: 0.2
