"""What the user is told when a run ends before its last step."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from data.messages import UserError, note
from runtime.command import command_line, short
from runtime.store.run import Run


class Stopped(KeyboardInterrupt):
    """A signal ended the run, which can be resumed."""


@contextmanager
def explained(run: Run, quietly: bool) -> Iterator[None]:
    resume_line = command_line("train", "--resume", short(run.folder))
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"out of memory with --micro-batch-size {run.micro_batch}; "
            f"add a smaller one, which leaves the result as it is, to: {resume_line}"
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"cannot write to {run.folder}: {error.strerror}. The earlier checkpoint is "
            f"intact; free some disk space, then: {resume_line}"
        ) from error
    except (Stopped, RuntimeError) as error:
        if not (run.job.signal or isinstance(error, Stopped)):
            raise  # else Ctrl-C also reached a compiler that torch had started
        if not quietly:
            launcher = " (under the same launcher)" if run.job.size > 1 else ""
            note(f"stopped at step {run.step:,}; continue{launcher} with: {resume_line}")
        raise Stopped from None
