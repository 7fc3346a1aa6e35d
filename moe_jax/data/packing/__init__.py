"""From a tokenized `corpus` to its `held_out` split and batches of packed `sequences`."""
