# @package _global_
# One component of the method changed at a time, on the shift suite.
hydra:
  sweeper:
    params:
      seed: 1,2,3
      task: photo_cartoon,photo_cartoon_tail,photo_cartoon_half,cartoon_photo,cartoon_photo_tail,cartoon_photo_half,near_far,near_far_tail,near_far_half,far_near,far_near_tail,far_near_half,lab1_lab2,lab2_lab1
      ablation: no_critic,no_uncertainty,no_offset,no_clusters,no_graph,balanced
