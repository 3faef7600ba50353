_target_: mada.objective.iwdan.IwDann
period: 100
weight: 1.0
width: 512
warmup: 0.0
ramp: 0.3
