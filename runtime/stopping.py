"""Stopping safely: Ctrl-C waits for a step's end, and whatever ends a run says how to go on."""

import errno
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from common.messages import UserError, command_line, is_out_of_memory, note, short
from runtime.store.run import Run


def _follow_updates(run: Run) -> Callable[[], int]:
    """Its result gives the step that the weights are of, or 0 in the middle of an update."""
    state = {"step": run.step}
    run.optimizer.register_step_pre_hook(lambda *_: state.update(step=0))
    run.optimizer.register_step_post_hook(lambda *_: state.update(step=run.step))
    return lambda: state["step"]


@contextmanager
def stopping_safely(run: Run, quietly: bool) -> Iterator[Callable[[], bool]]:
    """It gives a function that says whether any process has been asked to stop."""
    received = 0

    def should_stop() -> bool:
        return run.job.sum(received or run.job.has_lost_its_launcher()) > 0

    def remember(number: int, frame: object) -> None:
        nonlocal received
        received = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one leaves at once.

    numbers = [signal.SIGINT, signal.SIGTERM]
    # A terminal that closes sends SIGHUP, unless nohup has it ignored. Windows has none.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, remember) for number in numbers if in_main}
    whole = _follow_updates(run)
    resume = command_line("train", "--resume", short(run.folder))
    try:
        yield should_stop
        if not should_stop():
            return
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        kept = f"Step {run.saved:,} is intact" if run.saved else "Nothing is saved yet"
        raise UserError(f"{error}. {kept}; free some disk space, then: {resume}") from error
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            # Saving takes all processes, and the last step must not go without its score.
            if run.job.size == 1 and run.saved < whole() < run.timetable.steps:
                run.step = whole()
                run.optimizer.zero_grad()
                with suppress(RuntimeError, MemoryError):
                    run.save_last({})
            rows, smaller = run.micro_batch_size, "lower --dim, --layers or --context"
            advice = f"add a smaller one to: {resume}" if rows > 1 else smaller
            raise UserError(f"out of memory with --micro-batch-size {rows}; {advice}") from error
        if not received:  # If there was one, Ctrl-C has also reached torch's compiler.
            raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if not quietly:
        launcher = " (under the same launcher)" if run.job.size > 1 else ""
        note(f"stopped at step {run.saved:,}; continue{launcher} with: {resume}")
    raise KeyboardInterrupt
