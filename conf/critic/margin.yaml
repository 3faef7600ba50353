_target_: mada.critics.margin.MarginCritic
radius: 2.0
reg: 0.1
reg_m: 0.2
iterations: 20
