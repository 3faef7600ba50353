_target_: mada.objective.fixmatch.FixMatch
weight: 1.0
threshold: 0.95
warmup: 0.1
ramp: 0.2
