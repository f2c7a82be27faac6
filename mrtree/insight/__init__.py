"""Answers to questions about a job, as plain data. `display` turns them into lines.

stored     a stored job's trees, rebuilt from its records
"""
