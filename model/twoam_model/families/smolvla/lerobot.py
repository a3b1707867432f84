"""SmolVLA as LeRobot saves it, from its version 0.4 on."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from tokenizers import Tokenizer
from torch import Tensor

from twoam import hub
from twoam.config import convert, read_json
from twoam.errors import InputError
from twoam.spec import Count, Letterbox, PromptSpec, Side
from twoam_model import tokenizer
from twoam_model.families.smolvla.model import SmolVlaConfig
from twoam_model.family import Contents, Options, Size
from twoam_model.lerobot.folder import Folder, PolicyConfig
from twoam_model.prefix_lm import decoder, expert, siglip
from twoam_model.prefix_lm.config import DecoderConfig, FlowConfig
from twoam_model.prefix_lm.description import buckets, describe, embodied
from twoam_model.weights import Source

ROOT = "vlm_with_expert."
LETTERBOX = Letterbox(centred=False)
_VLM, _EXPERT = f"{ROOT}vlm.model", f"{ROOT}lm_expert"
_TOWER, _LANGUAGE = f"{_VLM}.vision_model", f"{_VLM}.text_model"
_AROUND_VIEW, _WHOLE_VIEW = "<fake_token_around_image>", "<global-img>"


class _Config(PolicyConfig, kw_only=True):
    num_steps: Count
    resize_imgs_with_padding: tuple[Side, Side]
    """Width, then height."""
    vlm_model_name: str
    attention_mode: str
    self_attn_every_n_layers: int
    add_image_special_tokens: bool
    adapt_to_pi_aloha: bool
    empty_cameras: int


class _Text(Struct):
    """The defaults here and below are transformers' own."""

    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    rms_norm_eps: float = 1e-6


class _Vision(Struct):
    num_attention_heads: Size = 16


class _Backbone(Struct):
    text_config: _Text
    vision_config: _Vision
    scale_factor: Size = 2


def prompt(limit: int) -> PromptSpec:
    text = PromptSpec(chat=False, head="", template="{instruction}\n", tail="", tidy="last_newline", view_grid=(1, 1))
    return replace(text, buckets=buckets(limit))


def load(path: Path, source: Source, options: Options) -> Contents:
    options.allow("a SmolVLA", "embodiment", "tokenizer", "backbone", "lerobot_version")
    folder = Folder(path, _Config, "smolvla_new_line_processor")
    found = folder.config
    if found.adapt_to_pi_aloha:
        raise InputError(f"{path} has adapt_to_pi_aloha, whose conversions twoam lacks. Fine-tune it without that")
    state, action, cameras = folder.state(), folder.action(), folder.cameras()
    backbone = options.backbone or found.vlm_model_name
    config = _config(source, found, _backbone(backbone), len(state.offset))
    name = folder.tokenizer()
    name = options.tokenizer or (backbone if name == found.vlm_model_name else name)
    vocabulary = tokenizer.read(name, "Name its folder or id with --tokenizer")
    if found.add_image_special_tokens:
        if found.empty_cameras and len(cameras) < len(folder.camera_features()):
            raise InputError(
                f"{path} has add_image_special_tokens around empty cameras, which twoam cannot drop exactly"
            )
        config = _with_markers(config, vocabulary)
    spec = describe(
        config,
        cameras=cameras,
        image_size=(found.resize_imgs_with_padding[1], found.resize_imgs_with_padding[0]),
        letterbox=LETTERBOX,
        prompt=prompt(folder.tokenization.max_length),
        horizon=found.chunk_size,
        executed=found.n_action_steps,
        state=state,
        action=action,
        relative=folder.relative(len(action.offset)),
    )
    return Contents(config, embodied(spec, folder.embodiment(options.embodiment)), vocabulary, _take(source, config))


def _backbone(name: str) -> _Backbone:
    try:
        return convert(read_json(hub.folder(name, ["config.json"]) / "config.json"), _Backbone, name)
    except InputError as error:
        raise InputError(
            f"SmolVLA's numbers of heads are in its backbone's config: {str(error).rstrip('.')}. "
            "Name the backbone's folder or id with --backbone"
        ) from None


def _config(source: Source, found: _Config, backbone: _Backbone, state_dim: int) -> SmolVlaConfig:
    text = backbone.text_config

    def llama(model: str) -> DecoderConfig:
        return DecoderConfig(
            **decoder.sizes(source, model),
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads or text.num_attention_heads,
            head_dim=source.shape(f"{model}.layers.0.self_attn.q_proj.weight")[0] // text.num_attention_heads,
            norm_eps=text.rms_norm_eps,
            activation="silu",
        )

    heads, every = backbone.vision_config.num_attention_heads, found.self_attn_every_n_layers
    config = SmolVlaConfig(
        vision=siglip.measure(source, _TOWER, heads, backbone.scale_factor, projector_bias=False),
        language=llama(_LANGUAGE),
        expert=llama(_EXPERT),
        flow=FlowConfig(
            steps=found.num_steps, width=found.max_action_dim, min_period=found.min_period, max_period=found.max_period
        ),
        vocabulary=source.shape(f"{_LANGUAGE}.embed_tokens.weight")[0],
        state_dim=state_dim,
        cross_layers=(),
    )
    if "cross" not in found.attention_mode:
        return config
    return replace(config, cross_layers=tuple(i for i, tap in enumerate(config.taps) if every <= 0 or tap % every))


def _with_markers(config: SmolVlaConfig, vocabulary: str) -> SmolVlaConfig:
    around, whole = map(Tokenizer.from_str(vocabulary).token_to_id, (_AROUND_VIEW, _WHOLE_VIEW))
    if around is None or whole is None:
        raise InputError(f"the tokenizer lacks {_AROUND_VIEW} or {_WHOLE_VIEW}, so it is not SmolVLM's")
    return replace(config, view_start=(around, whole), view_end=(around,))


def _take(source: Source, config: SmolVlaConfig) -> dict[str, Tensor]:
    weights = siglip.take(source, _TOWER, f"{_VLM}.connector.modality_projection.proj", config.vision)
    weights |= source.module("embedding", f"{_LANGUAGE}.embed_tokens", bias=False)
    weights |= decoder.take_prefix(source, _LANGUAGE, config.taps[-1] + 1)
    weights |= expert.take_state(source, "state_in", config.state_dim)
    weights |= expert.take_ends(source) | expert.take_mixer(source)
    cross = {name: [f"self_attn.{name[0]}_proj"] for name in ("q", "k", "v", "out")}
    for index in range(config.expert.layers):
        parts = (cross if index in config.cross_layers else decoder.ATTENTION) | decoder.MLP | decoder.NORMS
        weights |= source.modules(f"expert.layers.{index}", f"{_EXPERT}.layers.{index}", parts, bias=False)
    weights |= source.module("expert.norm", f"{_EXPERT}.norm", bias=False)
    source.drop(f"{ROOT}vlm.lm_head.")
    source.finish()
    return weights
