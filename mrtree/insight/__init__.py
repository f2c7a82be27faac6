"""Answers to questions about a job, as plain data. `display` turns them into lines. No store is changed here.

stored     a stored job's trees and partials        reloading   its program, and whether that has changed
preview    --dry-run: what would run, and why       calling     the job's functions, called in this process
why        what made a key's value                  naming      keys as they are typed
check      whether a job is safe as a tree          shapes      one key's values, reduced in many trees
comparing  equal, but for rounding                  weighing    which values are the large ones
"""
