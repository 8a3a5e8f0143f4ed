# @package _global_
offload: null
