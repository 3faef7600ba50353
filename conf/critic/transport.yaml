_target_: mada.critics.transport.TransportCritic
reg: 0.1
reg_m: 0.2  # null keeps the target marginal exact
task_weight: 0.0
iterations: 20
