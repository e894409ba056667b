# @package _global_
method: none
