"""Showing how far a long job has come. A report is one assignment, and rich is imported only when a bar is due."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Draw: TypeAlias = Callable[[str, float, float | None], None]  # the stage, how much of it is done, and of how much

PATIENCE = 1.0  # seconds before a bar appears
REDRAW_INTERVAL = 0.1


@dataclass
class _Job:
    state: tuple[str, float, float | None] = ("starting", 0, None)


# Ambient, since any stage may report, and none should have to carry the bar to those beneath it.
_job: ContextVar[_Job | None] = ContextVar("job", default=None)
_screen = threading.Lock()  # held by the one bar that may be drawn


def report(stage: str, done: float = 0, total: float | None = None) -> None:
    """Say what this thread's job is doing. Outside `shown`, nobody listens."""
    if job := _job.get():
        job.state = stage, done, total


def tracked(items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    """`items`, with a report of each."""
    report(stage, 0, total)
    for done, item in enumerate(items):
        report(stage, done, total)
        yield item


@contextmanager
def as_one_stage(stage: str, done: float = 0, total: float | None = None) -> Iterator[None]:
    """Report the block as a whole, and none of its own reports."""
    report(stage, done, total)
    token = _job.set(_Job())
    try:
        yield
    finally:
        _job.reset(token)


@contextmanager
def shown(title: str, is_wanted: bool | None = None) -> Iterator[None]:
    """Show the block's reports if it takes long: by default on a terminal or in a notebook. The outermost one decides.

    A thread draws them, and has ended when the block has. A block that forks or takes timings uses `bar` instead.
    """
    if _job.get():
        yield
        return
    job, finished = _Job(), threading.Event()

    def keep_drawing() -> None:
        if not finished.wait(PATIENCE):
            with bar(title, True) as draw:
                draw(*job.state)
                while not finished.wait(REDRAW_INTERVAL):
                    draw(*job.state)

    with ExitStack() as stack:
        stack.callback(_job.reset, _job.set(job))
        if _is_shown(is_wanted):
            painter = threading.Thread(target=keep_drawing, name="opsetc-progress", daemon=True)
            painter.start()
            stack.callback(painter.join)
            stack.callback(finished.set)
        yield


@contextmanager
def bar(title: str, is_wanted: bool | None = None) -> Iterator[Draw]:
    """A bar on standard error that has no thread: it is drawn when the function that this yields is called."""
    with ExitStack() as stack:
        if _is_shown(is_wanted) and _screen.acquire(blocking=False):
            stack.callback(_screen.release)
            yield _open_bar(title, stack)
        else:
            yield lambda stage, done, total: None


def _is_shown(is_wanted: bool | None) -> bool:
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return is_watched if is_wanted is None else is_wanted


def _open_bar(title: str, stack: ExitStack) -> Draw:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        return _line_writer(title)
    progress = Progress(
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task("", total=None, title=title)
    if console.is_jupyter:  # rich's own way needs ipywidgets
        output = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
        stack.callback(output.update, {"text/plain": ""}, raw=True)
    else:
        stack.enter_context(progress)

    def draw(stage: str, done: float, total: float | None) -> None:
        progress.tasks[0].total = total  # `update` takes None to mean no change
        progress.update(task, description=stage, completed=done)
        if console.is_jupyter:
            output.update(progress.make_tasks_table(progress.tasks))
        else:
            progress.refresh()

    return draw


def _line_writer(title: str) -> Draw:
    """For a pipe or a log: a line for each stage."""
    last = None

    def write(stage: str, done: float, total: float | None) -> None:
        nonlocal last
        if stage != last:
            print(f"{title}: {stage}", file=sys.stderr, flush=True)
        last = stage

    return write
