"""Answers to questions about a job, as plain data. `display` turns them into lines. No store is changed here.

stored     a stored job's trees and rows            reloading   its program, and whether that has changed
partials   a shard's keys, with their results       calling     the job's functions, called in this process
preview    --dry-run: what would run, and why       standouts   the top results and the largest keys
why        what made a key's value                  remapping   what each input of a leaf gave
check      whether a job is safe as a tree          shapes      one key's values, reduced in many trees
comparing  equal, but for rounding                  weighing    which values are the large ones
naming     keys as they are typed
"""
