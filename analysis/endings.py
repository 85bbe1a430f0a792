"""What the user is told when a run ends before its last step."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from data.messages import UserError, note
from runtime.command import command_line, is_out_of_memory, short
from runtime.store.run import Run


class Stopped(KeyboardInterrupt):
    """A signal ended the run, which can be resumed."""


@contextmanager
def explained(run: Run, quietly: bool) -> Iterator[None]:
    resume = command_line("train", "--resume", short(run.folder))
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        kept = (
            f"The checkpoint of step {run.step:,} is intact" if run.step else "Nothing is saved yet"
        )
        raise UserError(
            f"cannot write {error.filename or run.folder}: {error.strerror}. {kept}; "
            f"free some disk space, then: {resume}"
        ) from error
    except (Stopped, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            smaller = f"add a smaller one, which leaves the result as it is, to: {resume}"
            advice = smaller if run.micro_batch > 1 else "lower --dim, --layers or --context"
            raise UserError(
                f"out of memory with --micro-batch-size {run.micro_batch}; {advice}"
            ) from error
        if not (run.job.signal or isinstance(error, Stopped)):
            raise
        # After a signal, a RuntimeError means that Ctrl-C also reached torch's compiler.
        if not quietly:
            launcher = " (under the same launcher)" if run.job.size > 1 else ""
            note(f"stopped at step {run.step:,}; continue{launcher} with: {resume}")
        raise Stopped from None
