_target_: mada.objective.asa.Asa
history: 1000
entropy_weight: 0.1
weight: 0.1
width: 512
warmup: 0.0
ramp: 0.3
