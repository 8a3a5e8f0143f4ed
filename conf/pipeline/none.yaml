# @package _global_
pipeline: null
