# The default: classify, or raw if map, collate or fields is given.
defaults:
  - classify
  - _self_
is_auto: true
