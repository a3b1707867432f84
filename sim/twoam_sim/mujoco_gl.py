"""MuJoCo, set up to draw without a display. Import it from here: the choice is made on its first import."""

import os
import sys

from twoam.errors import TwoamError

GL_ADVICE = "On Debian or Ubuntu, run: sudo apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0"

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("LP_NUM_THREADS", "0")  # On views this small, Mesa's threads cost more than they save.

try:
    import mujoco
except ModuleNotFoundError:
    raise
except (ImportError, AttributeError, RuntimeError) as error:  # PyOpenGL reports a missing library in all three ways.
    raise TwoamError(f"MuJoCo cannot load OpenGL (MUJOCO_GL={os.getenv('MUJOCO_GL')}): {error}. {GL_ADVICE}") from None

# From 3.4 on boxes collide differently, so stored start states settle elsewhere and scores change without a word.
if mujoco.__version__.split(".")[:2] not in (["3", "2"], ["3", "3"]):
    raise TwoamError(f'LIBERO needs MuJoCo 3.2 or 3.3, not {mujoco.__version__}. Run: pip install ".[sim]"')

__all__ = ["GL_ADVICE", "mujoco"]
