_target_: mada.objective.jumbot.Jumbot
feature_weight: 0.0003
label_weight: 1.0
reg: 0.1
reg_m: 0.3
warmup: 0.1
ramp: 0.2
