"""Says why a plan is as it is."""

from gatepost.sizing.budget import GB, GPU_RESERVE_SHARE
from gatepost.sizing.plan import Plan
from vlm_engine.planning.costs import expert_bytes
from vlm_engine.planning.fitting import MOST_CACHE_SHARE, MOST_FRAME_S, PICTURE_SIDES, Fit


def reasons_for(made: Plan) -> list[str]:
    fit, setup, host = made.fit, made.fit.setup, made.site.host
    kept = host.memory_bytes - made.site.budget.usable
    reasons = [f"Of {host.memory_bytes / GB:.3g} GB, the system and other programs keep {kept / GB:.2g} GB."]
    if host.gpu_bytes:
        needed = sum(each.footprint.in_mlx for each in (fit, made.large) if each)
        reasons.append(f"The GPU may hold {host.gpu_bytes / GB:.1f} GB, and needs {needed / GB:.1f}.")
        if needed > (1 - GPU_RESERVE_SHARE) * host.gpu_bytes:
            reasons.append("That leaves less than a fifth for other programs, so a smaller model is safer.")
    sizes = {each.entry.model: f" ({each.entry.download_bytes / GB:.1f} GB)" for each in made.offered}
    reasons += [f"Not {model}{sizes.get(model, '')}: {why}." for model, why in made.passed_over.items()]
    if fit.setup.expert_cache:
        reasons.append(_streaming(fit))
    if fit.options.weight_bits == 4:
        reasons.append("The weights are 4 bits wide, which costs some quality.")
    if setup.shape.tower and not setup.shape.tower.fixed_side and setup.picture_side < max(PICTURE_SIDES):
        reasons.append("Larger pictures would take too much memory or time.")
    if setup.context_tokens < setup.shape.max_context:
        reasons.append(
            f"The context is cut from {setup.shape.max_context:,} tokens, to keep the caches within "
            f"{MOST_CACHE_SHARE:.0%} of the engine's budget and within what the weights leave."
        )
    reasons.append(fit.kv_reason)
    if fit.frame_s > MOST_FRAME_S:
        reasons.append("It is slow here, so descriptions will fall behind a busy camera.")
    if not fit.entry.sees:
        reasons.append("It reads text only, so it cannot describe events.")
    if not fit.entry.has_run:
        reasons.append("This project has not run this model, so its figures are estimates from its config.")
    return reasons + (_reasons_for_large(made.large) if made.large else [])


def _reasons_for_large(fit: Fit) -> list[str]:
    reasons = [f"Room is kept for {fit.entry.model}, which is loaded for questions and scheduled work."]
    if fit.setup.expert_cache:
        reasons.append(_streaming(fit))
    if not fit.entry.sees:
        reasons.append("It reads text only, so the usual model answers about pictures.")
    return reasons


def _streaming(fit: Fit) -> str:
    experts = expert_bytes(fit.setup)
    return (
        f"Its {experts / GB:.1f} GB of experts stay on disk, with {fit.footprint.expert_cache / experts:.0%} "
        "of them cached. Each prompt reads nearly all the rest, so keep it on an SSD."
    )
