_target_: mada.objective.shot.Shot
weight: 0.3
warmup: 0.1
ramp: 0.0
