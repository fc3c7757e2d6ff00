# @package _global_
# The default, by name, so that a sweep can list it: the fastest lossless mode that the model supports.
decode: null
