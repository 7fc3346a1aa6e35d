from moe_jax.cli import app

app(prog_name="moe-jax")
