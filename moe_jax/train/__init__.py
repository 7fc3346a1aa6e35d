"""The trainer. `loop.train` is the place to start reading.

Config: `settings` assembles a `config`, through `yaml_text` and `schema`.
A step: `models` and `untrained_tokens`, `optimizer`, `step` and its `metrics`.
The folder: `opening` claims a `run_folder` and its `run_corpus` by the rules of `resuming`.
    `checkpoints` with its `array_writer`, `logs` and `tensorboard` fill it.
Around the loop: `launching`, `hosts`, `stopping`, `diagnosis`, `evaluation` and `continuation`,
    and `speed` with its `flops` and `chips`.
"""
