# @package _global_
privacy: null
