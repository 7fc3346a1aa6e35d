"""The trainer. `loop/trainer.py` is the place to start reading.

A `config` gives one of the `models` and an `optimizer`. The `loop` runs the compiled `step` on all
`hosts`, and writes checkpoints into the `run_folder` and metrics into the `logs`. MFU follows from
the model's `flops` and the peaks of the `chips`.
"""
