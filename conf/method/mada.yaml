# docs/method.md gives the value of each `auto`.
_target_: mada.objective.mada.MadaLoss
critic_weight: 1.0
relaxation: per_class  # none, global or per_class
beta: auto
uncertainty: guided  # guided, min_entropy, shannon, renyi, hinge or none
uncertainty_weight: auto
guide: auto  # model, anchor or clusters
centre: auto
neighbour_weight: auto
lift: auto
threshold: auto
rebalance: auto
warmup: 0.1
