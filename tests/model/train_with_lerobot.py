"""Run by the real LeRobot's Python: fine-tunes small base models by `lerobot-train`, and notes what they were fed.

usage: train_with_lerobot.py JOBS.json, which maps each run's folder to the arguments of `fine_tune`.
"""

import json
import sys
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.factory import get_policy_class
from lerobot.scripts import lerobot_train
from save_with_lerobot import save


def fine_tune(folder, data_set, rename_map, **base):
    save(folder / "base", **base)
    policy, frames, fed = get_policy_class(base["kind"]), LeRobotDataset("local/set", root=data_set), []
    forward = policy.forward

    def noting(self, batch, *more, **named):
        tokens, mask = batch["observation.language.tokens"], batch["observation.language.attention_mask"]
        for index, ids, real in zip(batch["index"].flatten().tolist(), tokens, mask, strict=True):
            frame = frames[index]
            row = {key: frame[key].tolist() for key in ("episode_index", "frame_index", "observation.state")}
            picture = (frame["observation.images.agent_view"] * 255).round().byte().permute(1, 2, 0).tolist()
            fed.append(row | {"task": frame["task"], "ids": ids[real].tolist(), "picture": picture})
        return forward(self, batch, *more, **named)

    policy.forward = noting
    sys.argv[1:] = [
        f"--policy.path={folder / 'base'}",
        "--policy.push_to_hub=false",
        "--dataset.repo_id=local/set",
        f"--dataset.root={data_set}",
        f"--rename_map={json.dumps(rename_map)}",
        f"--output_dir={folder / 'run'}",
        *("--steps=3", "--batch_size=4", "--num_workers=0"),
    ]
    lerobot_train.main()
    (folder / "fed.json").write_text(json.dumps(fed))


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        fine_tune(Path(name), **job)
