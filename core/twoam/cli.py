"""What every command does the same way: options, errors, signals and progress."""

import functools
import itertools
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from twoam.errors import TwoamError
from twoam.messages import HINTS

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

POSITIVE, NATURAL = click.IntRange(min=1), click.IntRange(min=0)
keys_option = click.option("--keys", metavar="DIR", help="a folder made by twoam-keys, for links beyond loopback")

EXTRA_OF_MODULE = {
    "onnxruntime": "cpu",
    **dict.fromkeys(["tensorrt", "cuda"], "gpu"),
    **dict.fromkeys(["torch", "transformers", "onnx", "onnx_ir", "onnxscript", "safetensors", "yaml"], "export"),
    **dict.fromkeys(["accelerate", "h5py", "pyarrow", "tensorboard"], "train"),
    **dict.fromkeys(["libero", "robosuite", "mujoco"], "sim"),
    **dict.fromkeys(["franky", "pyrealsense2"], "franka"),
    **dict.fromkeys(["cv2", "scipy"], "calibrate"),
    "av": "viz",
}


def say(message: str) -> None:
    """Tell the user something. Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


def progress(items: Iterable[T], description: str) -> Iterable[T]:
    """`items`, with a bar on the terminal while they are worked through."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)


def options(*each: Callable[[F], F]) -> Callable[[F], F]:
    """Several of click's options as one decorator, in the order that the help shows."""
    return lambda function: functools.reduce(lambda inner, option: option(inner), reversed(each), function)


def relay_options(point: Callable[[str], object]) -> Callable[[F], F]:
    """`--say` and an option for each hint, whose text `point` reads."""
    text = "in place of an Agent's choice, repeat this"
    return options(
        click.option("--say", metavar="TEXT", help=f"{text} subtask"),
        *(
            click.option(f"--{hint}", type=point, metavar="X,Y", help=f"{text} {hint} point, 0 to 1000")
            for hint in HINTS
        ),
    )


def exclusive(*flags: str, required: bool = False) -> None:
    """A usage error if more than one of the running command's `flags` was given, or none where one is `required`."""
    context = click.get_current_context()
    names = {option.opts[0]: option.name or "" for option in context.command.params}
    given = [flag for flag in flags if context.get_parameter_source(names[flag]) is ParameterSource.COMMANDLINE]
    if len(given) > 1:
        raise click.UsageError(f"{given[1]} is not allowed with {given[0]}")
    if required and not given:
        raise click.UsageError(f"one of {', '.join(flags)} is required")


class Script(click.Command):
    """A console script: mistakes end in one message, and SIGTERM unwinds as Ctrl-C does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click would take the next option for a missing value, and `--say $EMPTY --shadow` would then move the arm.
        options = [option for option in self.params if isinstance(option, click.Option) and not option.is_flag]
        for flag, value in itertools.pairwise(args):
            if re.match(r"(-h|--[\w-]+)(=|$)", value) and any(flag in option.opts for option in options):
                raise click.UsageError(f"{flag} needs a value, and {value} is an option", ctx)
        return super().parse_args(ctx, args)

    def __call__(self, argv: Sequence[str] | None = None) -> int:
        """Run the command, and return its exit status."""
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            with self.make_context(self.name, list(sys.argv[1:] if argv is None else argv)) as context:
                return self.invoke(context) or 0
        except click.exceptions.Exit as end:
            return end.exit_code
        except click.UsageError as error:
            say(f"See `{self.name} --help`.\nerror: {error.format_message()}")
            return error.exit_code
        except (TwoamError, OSError) as error:
            say(f"error: {error}")
        except ModuleNotFoundError as error:
            extra = EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
            if extra is None:
                raise
            say(f'error: {error.name} is not installed. In the twoam checkout, run: pip install ".[{extra}]"')
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            signal.signal(signal.SIGTERM, previous)
        return 1


def command(name: str) -> Callable[[Callable[..., int | None]], Script]:
    """Make a function with click's options into `main(argv=None) -> int`. Its docstring is the help."""
    settings: dict[str, Any] = {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120}
    return click.command(name, cls=Script, context_settings=settings)
