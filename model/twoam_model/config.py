"""The sizes that `twoam-train` takes under `[model.sizes]`."""

from twoam_model.families.qwen_flow.config import ExpertConfig, LanguageConfig, ModelConfig, VisionConfig

__all__ = ["ExpertConfig", "LanguageConfig", "ModelConfig", "VisionConfig"]
