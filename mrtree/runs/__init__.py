"""A run from its start to its answer: what the command line and the library share.

commands    run, resume and result           preparing   load the job, list its inputs
execution   lock, stages, records, sweep     staging     a stage's items, tree and ledger
versions    ids and fingerprints of code     journal     events and records
delivering  the output                       endings     messages
"""
