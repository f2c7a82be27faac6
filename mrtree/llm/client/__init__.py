"""Everything between a question and a model's checked answer. `session` is the way in."""
