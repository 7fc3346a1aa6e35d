"""Where the commands keep compiled programs."""

import contextlib
import os

import jax
import platformdirs

LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"
"""With JAX's own second, each start would compile the programs that make the first state."""


def keep_compiled_programs() -> None:
    """Gives JAX's persistent cache a place, unless the user has chosen one."""
    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] is None and chosen["jax_enable_compilation_cache"]:
        folder = platformdirs.user_cache_path("moe-jax", appauthor=False)
        with contextlib.suppress(OSError):  # A read-only home only costs time.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # JAX runs what it finds there.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            if LEAST_SECONDS.upper() not in os.environ:
                jax.config.update(LEAST_SECONDS, 0.1)
