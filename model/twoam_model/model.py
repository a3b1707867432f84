"""The Action Model that `twoam-train` trains."""

from twoam_model.families.qwen_flow.model import ActionModel, Inputs

__all__ = ["ActionModel", "Inputs"]
