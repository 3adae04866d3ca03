"""The models that the planner chooses from, and the look-up of any other model."""

from dataclasses import dataclass, replace

from vlm_engine import hub
from vlm_engine.hub.files import list_shards
from vlm_engine.hub.models import explain_damage, is_folder_name
from vlm_engine.planning.spec import ModelConfig, ModelSpec, UnknownModelSpec, read_spec, spec_from_config


@dataclass(frozen=True)
class CatalogEntry:
    """A model, with enough of its config to plan for it without downloading it."""

    model: str
    spec: ModelSpec
    is_tested: bool = False
    """Whether this project has run these weights. That was on Linux: nothing has run on a Mac.

    If not, `spec` is unverified. It comes from other projects' copies of the config, and the size of the
    download is estimated from it.
    """

    @property
    def name(self) -> str:
        return self.model.partition("/")[2]

    @property
    def has_vision(self) -> bool:
        return self.spec.vision is not None

    @property
    def download_bytes(self) -> int:
        return self.spec.file_bytes


def _text(layers: int, width: int, heads: int, kv_heads: int, **more: object) -> ModelConfig:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"num_hidden_layers": layers, "hidden_size": width, **sizes, **more}


def _vision(layers: int, width: int, mlp_width: int) -> ModelConfig:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "patch_size": 16,
    }


_SMALL_VISION, _MEDIUM_VISION, _LARGE_VISION = (
    _vision(12, 768, 3072),
    _vision(24, 1024, 4096),
    _vision(27, 1152, 4304),
)


def _smolvlm(size: str, file_bytes: int, text: ModelConfig) -> CatalogEntry:
    config = {
        "model_type": "smolvlm",
        "scale_factor": 4,
        "text_config": {**text, "vocab_size": 49_280, "max_position_embeddings": 8192},
        "vision_config": {**_SMALL_VISION, "image_size": 512},
    }
    model = f"HuggingFaceTB/SmolVLM2-{size}-Video-Instruct"
    return CatalogEntry(model, spec_from_config(config, file_bytes), is_tested=True)


def _qwen(name: str, vision: ModelConfig, value_heads: int, text: ModelConfig) -> CatalogEntry:
    common = {
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    config = {
        "model_type": "qwen3_5_moe" if "num_experts" in text else "qwen3_5",
        "quantization": {"bits": 4},
        "text_config": {**common, **text},
        "vision_config": {**vision, "spatial_merge_size": 2},
    }
    return CatalogEntry(f"mlx-community/{name}-4bit", spec_from_config(config))


def _qwen_experts(width: int) -> ModelConfig:
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": 256, "num_experts_per_tok": 8, **widths}


_GEMMA = {
    "model_type": "gemma4",
    "quantization": {"bits": 4},
    "vision_soft_tokens_per_image": 280,
    # The vision encoder's dimensions are a guess, from its published parameter count.
    "vision_config": {**_LARGE_VISION, "pooling_kernel_size": 3},
    "text_config": {
        **_text(30, 2816, 16, 8, intermediate_size=2112, head_dim=256, tie_word_embeddings=True),
        "vocab_size": 262_144,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "sliding_window_pattern": 6,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
}
_GRANITE = {
    **_text(24, 1024, 16, 8, intermediate_size=512, num_local_experts=32, num_experts_per_tok=8),
    "model_type": "granitemoe",
    "vocab_size": 49_155,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}

CATALOG = (
    _qwen("Qwen3.5-122B-A10B", _LARGE_VISION, 64, _text(48, 3072, 32, 2, **_qwen_experts(1024))),
    _qwen("Qwen3.6-35B-A3B", _LARGE_VISION, 32, _text(40, 2048, 16, 2, **_qwen_experts(512))),
    CatalogEntry("mlx-community/gemma-4-26b-a4b-it-4bit", spec_from_config(_GEMMA)),
    _qwen("Qwen3.5-9B", _LARGE_VISION, 32, _text(32, 4096, 16, 4, intermediate_size=12_288)),
    _qwen(
        "Qwen3.5-4B",
        _MEDIUM_VISION,
        32,
        _text(32, 2560, 16, 4, intermediate_size=9216, tie_word_embeddings=True),
    ),
    _qwen(
        "Qwen3.5-2B",
        _MEDIUM_VISION,
        16,
        _text(24, 2048, 8, 2, intermediate_size=6144, tie_word_embeddings=True),
    ),
    _smolvlm("500M", 2_029_990_624, _text(32, 960, 15, 5, intermediate_size=2560)),
    _smolvlm("256M", 1_025_998_224, _text(30, 576, 9, 3, intermediate_size=1536)),
    CatalogEntry(
        "ibm-granite/granite-3.1-1b-a400m-instruct", spec_from_config(_GRANITE, 2_669_283_096), is_tested=True
    ),
)
"""The most capable first."""


def find_entry(name: str) -> CatalogEntry | None:
    """Finds a model by its hub id, or by an unambiguous start of the part after the slash, ignoring case."""
    wanted = name.strip().lower()
    found = [e for e in CATALOG if wanted == e.model.lower() or f"{e.name.lower()}-".startswith(f"{wanted}-")]
    return found[0] if len(found) == 1 else None


def full_name(name: str) -> str:
    """Expands the short name of a catalog model to its hub id. Any other name is returned unchanged."""
    listed = None if is_folder_name(name) else find_entry(name)
    return listed.model if listed else name


def look_up(name: str) -> CatalogEntry:
    """Describes any model without downloading its weights.

    It reads the model's files if they are on disk, or else the catalog, or else its config on the hub.
    """
    name = full_name(name)
    listed = find_entry(name)
    if is_folder_name(name) or hub.is_cached(name):
        spec = read_spec(hub.fetch(name))
        return replace(listed, spec=spec) if listed and listed.model == name else CatalogEntry(name, spec)
    return listed or _from_hub(name)


def look_up_weight_bytes(name: str) -> int:
    """Returns the size of a model's weights. It is for draft models, whose configs `look_up` cannot read."""
    if is_folder_name(name) or hub.is_cached(name):
        return sum(file.stat().st_size for file in list_shards(hub.fetch(name)))
    from vlm_engine.hub import download  # Slow to import.

    with explain_damage(name):
        return download.list_files(name).weight_bytes


def _from_hub(name: str) -> CatalogEntry:
    from vlm_engine.hub import download  # Slow to import.

    with explain_damage(name):
        listing = download.list_files(name)
    config = download.read_config(listing)
    try:
        return CatalogEntry(name, spec_from_config(config, listing.weight_bytes))
    except (ValueError, TypeError, AttributeError) as error:
        raise UnknownModelSpec(f"Cannot read the shape of model {name}: {error}") from error
