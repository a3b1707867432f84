"""Qwen3-VL with a flow-matching expert: the 2AM paper's Action Model, which `twoam-train` trains, and StarVLA's."""
