"""A new JAX release should break one file, not many."""

import re
from pathlib import Path

import moe_jax

UNSTABLE = re.compile(
    r"\b(jax|jaxlib|flax|nnx|tokamax|optax|orbax|lax|jnp|pl|plgpu|pltpu)(\.\w+)*\._[a-z]"
    r"|from (jax|jaxlib|flax|tokamax|optax|orbax)\b\S* import (.*, )?_"
    r"|\b(jax|flax|tokamax)\.__version"
    r"|hasattr\((jax|lax|jnp|nnx|pl|plgpu|pltpu)\b"
)


def test_only_one_file_uses_private_names_or_asks_for_a_version():
    package = Path(moe_jax.__file__).parent
    users = {x.name for x in package.rglob("*.py") if UNSTABLE.search(x.read_text("utf-8"))}
    assert users == {"_compat.py"}
