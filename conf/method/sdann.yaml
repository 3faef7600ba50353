_target_: mada.objective.sdann.SDann
beta: 4.0
weight: 1.0
width: 512
warmup: 0.0
ramp: 0.3
