# @package _global_
method:
  guide: anchor
