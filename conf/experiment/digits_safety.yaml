# @package _global_
# What adapting costs where there is little or nothing to gain.
hydra:
  sweeper:
    params:
      seed: 1,2,3
      data: mnist_usps,usps_usps
      data.shift: 0,2
      method: mada,source_only
