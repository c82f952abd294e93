"""A profile in the JSON Trace Event format, which Perfetto opens."""

import json
from typing import Any

from opsetc.reports.profile import RUNS, Profile

# Times are written in microseconds and read in nanoseconds. Slices that rounding made overlap would be dropped.
GAP_NANOSECONDS = 2
METHOD = f"median of {RUNS} runs each, laid end to end; start times are not measured"


def trace_text(profile: Profile) -> str:
    track = {"pid": 1, "tid": 1}
    names = {"process_name": f"{profile.title} ({profile.description['target']})", "thread_name": f"kernels: {METHOD}"}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": key, **track, "ts": 0, "args": {"name": name}} for key, name in names.items()
    ]
    start = 0
    for kernel in (kernel for kernel in profile.kernels if kernel.seconds):
        duration = round(1e9 * kernel.seconds)
        details = {"kernel": kernel.number, "nodes": kernel.nodes, "op": kernel.op, "output": kernel.output}
        details |= {title: text for title, text in profile.figures(kernel).items() if text}
        times = {"ts": start / 1e3, "dur": duration / 1e3}
        events.append({"ph": "X", "name": kernel.name, "cat": kernel.kind, **track, **times, "args": details})
        start += duration + GAP_NANOSECONDS
    about = {"method": METHOD, "threads": profile.threads, "compiler": profile.description["compiler"]}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about})
