_target_: mada.objective.cdan.Cdan
weight: 1.0
width: 512
warmup: 0.0
ramp: 0.3
