# @package _global_
# The default method, unchanged.
{}
