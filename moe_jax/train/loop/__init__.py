"""The training loop in `trainer`, with its `startup`, `signals` and `diagnosis` of NaNs."""
