_target_: mada.objective.centred.Centred
warmup: 0.1
