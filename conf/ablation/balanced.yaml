# @package _global_
method:
  relaxation: none
