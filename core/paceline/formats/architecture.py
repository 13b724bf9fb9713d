"""The sizes of a transformer, read from its config with no help from transformers, which needs torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from paceline.formats.pretrained import CONFIG, MAX_CONFIG_BYTES, PretrainedError

Size = Annotated[int, Field(ge=0, le=1 << 31)]
_OTHER_DESIGNS = (
    "mamba_",
    "ssm_",
    "lru_",
    "state_size",
    "attention_hidden_size",
    "num_hidden_groups",
    "hidden_size_per",
)
"""The beginnings of settings of layers that are not counted here, or that share their weights."""
_MISCOUNTED = {"aria_text", "doge", "dory", "ergo", "git", "hrm_text", "longcat_flash", "moshi", "rwkv", "xlstm"}
"""Models whose configs have the usual names, and mean something else by them."""


def parse_config(file: IO[bytes]) -> dict[str, Any]:
    with file, suppress(ValueError, RecursionError):
        if isinstance(config := json.loads(file.read(MAX_CONFIG_BYTES)), dict):
            return config
    raise PretrainedError(f"its {CONFIG} is not a JSON object")


def _any_of(*names: str, default: Any = 0) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Config(BaseModel):
    """Each family of models has its own names."""

    model_type: str = ""
    width: Size = _any_of("hidden_size", "n_embd", "d_model", "dim")
    layers: Size = _any_of("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads: Size = _any_of("num_attention_heads", "n_head", "n_heads", "num_heads")
    key_heads: Size = _any_of("num_key_value_heads")
    head_dim: Size = _any_of("qk_head_dim", "head_dim")
    kv_lora_rank: Size = 0
    multi_query: bool = False
    inner: Size = _any_of("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim", "dff")
    experts: Size = _any_of("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    chosen_experts: Size = _any_of("num_experts_per_tok", "moe_k")
    shared_experts: Size = _any_of("n_shared_experts", "num_shared_experts")
    expert_inner: Size = _any_of("moe_intermediate_size")
    shared_inner: Size = _any_of("shared_expert_intermediate_size", "shared_intermediate_size")
    vocab_size: Size = 0
    tie_word_embeddings: bool = True
    positions: Size = _any_of("max_position_embeddings", "n_positions")
    image_size: Size = 0
    patch_size: Size = 0
    activation: str = _any_of("hidden_activation", "hidden_act", "activation_function", "activation", default="gelu")
    rms_norm_eps: float = 0
    dropout: float = _any_of("hidden_dropout_prob", "resid_pdrop", "hidden_dropout", "dropout")
    attention_dropout: float = _any_of("attention_probs_dropout_prob", "attn_pdrop", "attention_dropout")


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True)

    width: int
    layers: int
    heads: int
    queries: int
    keys: int
    """These two are widths, over all heads."""
    inner: int
    """The width of the feed-forward layers that one token goes through."""
    all_inner: int
    """The same with all of a mixture's experts."""
    experts: int
    is_gated: bool
    has_slow_gelu: bool
    """GPT-2's, which is written as several operations that each keep their input."""
    has_dropout: bool
    has_attention_dropout: bool
    vocabulary: int
    is_tied: bool
    most_tokens: int
    """That it takes, or 0 if there is no limit. An image has just so many."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self | None:
        """None for a model that is not a stack of like transformer blocks, such as ResNet, Swin or Mamba."""
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        if any(key.startswith(_OTHER_DESIGNS) and each for key, each in text.items()) or text.get("is_encoder_decoder"):
            return None
        if str(config.get("model_type")).startswith(("clip", "siglip")):  # only its tower for images is trained
            return None
        try:
            read = _Config.model_validate({key: each for key, each in {**config, **text}.items() if each is not None})
        except ValidationError:
            return None
        patches = read.patch_size and not read.vocab_size and (read.image_size // read.patch_size) ** 2 + 1
        if read.model_type in _MISCOUNTED or not (
            read.width and read.layers and read.heads and (read.vocab_size or patches)
        ):
            return None
        head = read.head_dim or read.width // read.heads
        is_gated = read.activation in ("silu", "swiglu") or bool(read.rms_norm_eps) or read.model_type == "modernbert"
        is_gated &= read.activation not in ("relu2", "xielu") or read.model_type == "bitnet"
        dense = read.inner or 4 * read.width
        expert = read.expert_inner or dense
        shared = read.shared_inner or read.shared_experts * expert
        return cls(
            width=read.width,
            layers=read.layers,
            heads=read.heads,
            queries=read.heads * head,
            keys=read.kv_lora_rank or (read.key_heads or (1 if read.multi_query else read.heads)) * head,
            inner=read.chosen_experts * expert + shared if read.experts else dense,
            all_inner=read.experts * expert + shared if read.experts else dense,
            experts=read.experts,
            is_gated=is_gated,
            has_slow_gelu=read.activation in ("gelu_new", "gelu_fast"),
            has_dropout=read.dropout > 0,
            has_attention_dropout=read.attention_dropout > 0,
            vocabulary=read.vocab_size,
            is_tied=read.tie_word_embeddings,
            most_tokens=patches or read.positions,
        )

    @property
    def block_parameters(self) -> int:
        return self.width * (2 * self.queries + 2 * self.keys + (2 + self.is_gated) * self.all_inner)

    def embedding_parameters(self, with_output: bool) -> int:
        return self.vocabulary * self.width * (2 if with_output and not self.is_tied else 1)

    def parameters(self, with_output: bool = True) -> int:
        """`with_output` counts a language model's output layer. Norms and biases are too few to matter."""
        return self.layers * self.block_parameters + self.embedding_parameters(with_output)
