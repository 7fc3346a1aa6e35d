"""Generation. `scheduler` runs the compiled `programs`, in the sizes that `shapes` chooses."""

from moe_jax.models.generation.api import generate, stream
from moe_jax.models.generation.results import Generation

__all__ = ["Generation", "generate", "stream"]
