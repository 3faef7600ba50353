# @package _global_
# Disables the critic's loss, and the class budget's cost in the pseudo-label assignment.
method:
  critic_weight: 0.0
