"""Published routers, at the size of one published model each."""

from moe_jax.routing.config import Capacity, Groups, RouterConfig

# transformers leaves 1/top_k out of its balance loss, so its 0.001 is multiplied by top_k.
PRESETS = {
    "switch": RouterConfig(
        128,
        1,
        jitter=0.01,
        normalize=False,
        capacity=Capacity(1.25, eval_factor=2.0, priority="position"),
        expert_loss=0.01,
    ),
    "gshard": RouterConfig(
        128,
        2,
        select="gumbel_after_first",
        normalize=False,
        capacity=Capacity(1.0, priority="choice"),
        normalize_after_drop=True,
        expert_loss=0.01,
        count_first_choice_only=True,
    ),
    "mixtral": RouterConfig(8, 2, expert_loss=0.002, loss_scope="all_layers"),
    "qwen3": RouterConfig(128, 8, expert_loss=0.008, loss_scope="all_layers"),
    "deepseek_v2": RouterConfig(
        160,
        6,
        groups=Groups(8, 3),
        normalize=False,
        scale=16.0,
        expert_loss=0.003,
        device_loss=0.05,
        comm_loss=0.02,
        loss_scope="sequence",
    ),
    "deepseek_v3": RouterConfig(
        256,
        8,
        score="sigmoid",
        groups=Groups(8, 4, rated_by=2),
        scale=2.5,
        expert_loss=1e-4,
        loss_scope="sequence",
        bias_update="sign",
    ),
    "deepseek_v4": RouterConfig(
        256,
        6,
        score="sqrtsoftplus",
        scale=1.5,
        expert_loss=1e-4,
        loss_scope="sequence",
        bias_update="sign",
    ),
    "phi_moe": RouterConfig(16, 2, select="sparsemixer", normalize=False),
    "longcat": RouterConfig(
        512, 12, zero_experts=256, normalize=False, scale=6.0, bias_update="sign"
    ),
}
