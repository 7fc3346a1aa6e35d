"""The `data` keys of a run."""

import dataclasses

from moe_jax.errors import require, require_integers


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str | None = None
    """A file or a folder. None is the source of Python's standard library."""
    tokenizer: str | None = None
    """A folder, a tokenizer.json, a hub id or "bytes". None: the pretrained model's, or bytes."""
    chat_template: str | None = None
    """A Jinja file that replaces the tokenizer's own template."""
    text_key: str = "text"
    held_out: float = 0.05
    """The share that is kept for evaluation, unless the data has a validation split."""
    max_held_out_tokens: int = 262_144

    def __post_init__(self) -> None:
        require(self.path != "", "path is empty")
        require(0 <= self.held_out < 1, f"held_out must lie in [0, 1), got {self.held_out}")
        require_integers(self, "max_held_out_tokens", at_least=2)
