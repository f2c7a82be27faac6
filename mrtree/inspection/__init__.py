"""Answers to questions about a job, as plain data, which `views` turns into text. No store is changed here.

stored      a stored job's trees and rows             reloading   its code, and whether that has changed
partials    a shard's keys, with their results        calling     calls the job's functions in this process
failures    failures, grouped by kind                 ranking     which values are the largest
why         what made a key's value                   remapping   what each input of a leaf contributed
check       whether a job is safe to run as a tree    shapes      one key's values, reduced in many trees
dry_run     what a run would do, and why              comparing   equality, apart from rounding
"""
