# @package _global_
encryption: null
