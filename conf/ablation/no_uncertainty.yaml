# @package _global_
method:
  uncertainty: none
