"""`--log-with`: a run's figures, sent to the trackers that accelerate knows."""

import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from common.messages import UserError, listed
from configs.settings import Settings


def check(names: tuple[str, ...]) -> None:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"--log-with {name} is not one of {listed(LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"--log-with {name} needs its package: pip install {name}")


def start(accelerator: Any, settings: Settings, folder: Path, stack: ExitStack) -> None:
    accelerator.log_with = [
        name for name in dict.fromkeys(settings.log_with) if name != "tensorboard"
    ]
    if not accelerator.log_with:
        return
    accelerator.project_configuration.set_directories(str(folder))
    name = folder.resolve().name
    options = {"wandb": {"name": name, "group": name, "dir": str(folder)}}
    try:
        accelerator.init_trackers("nanoglu", tomllib.loads(settings.to_toml()), options)
    except Exception as error:  # each tracker has errors of its own, such as for a missing login
        raise UserError(
            f"--log-with {' '.join(settings.log_with)} cannot start: {error}"
        ) from error

    def finish(error_type: type[BaseException] | None, *_: object) -> None:
        for tracker in accelerator.trackers:
            if error_type and tracker.name == "wandb":  # Or it shows a diverged run as finished.
                tracker.tracker.finish(exit_code=1)
            else:
                tracker.finish()

    stack.push(finish)
