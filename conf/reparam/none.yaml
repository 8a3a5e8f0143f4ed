# @package _global_
reparam: null
