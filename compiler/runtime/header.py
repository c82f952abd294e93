"""The C header of a compiled library."""

import json
import re
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from opsetc.errors import Error
from opsetc.runtime.signature import TensorInfo
from opsetc.targets.systems import System

_TEMPLATE = """\
/* {name}: a model compiled by opsetc for {target} on {system}.
{ports}   Link with its shared library, or with its static one{needs}. */
#ifndef {name}_OPSETC_H
#define {name}_OPSETC_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{tensor}
enum {{ {name}_INPUT_COUNT = {inputs}, {name}_OUTPUT_COUNT = {outputs} }};

/* A context owns its memory, state and threads, and serves one call at a time. All contexts share the weights. */
typedef struct {name}_context {name}_context;

/* With 0 threads, it takes the number given when compiling, or else the cores that the process may use.
   It returns NULL if memory is short or the CPU lacks an instruction.
   If all of the model's sizes are fixed, runs allocate nothing further. */
{name}_context *{name}_create(int threads);

/* Returns 0, or an error code. The tensors come in the order above, and outputs must not overlap inputs.
   An output with null `data` is filled in by the context, shape included, and is valid until the next run. */
int {name}_run({name}_context *, const opsetc_tensor *inputs, opsetc_tensor *outputs);

/* Why the last call on the context failed. For NULL, why this thread's last {name}_create failed. */
const char *{name}_error(const {name}_context *);

/* Puts the model's variables back to their initial values. */
void {name}_reset({name}_context *);

/* Ends the context's threads and frees its memory, the outputs that it provided included. NULL is ignored. */
void {name}_destroy({name}_context *);

/* JSON with the format version, the target, the inputs, the outputs and the kernels.
   If the library holds code for several targets, it describes the code that this CPU runs. */
const char *{name}_describe(void);

/* Later runs add each kernel's time to `seconds`, which has an entry for each kernel in the description. NULL stops. */
void {name}_profile({name}_context *, double *seconds);
{interrupt}{streams}
#ifdef __cplusplus
}}
#endif
#endif
"""

_INTERRUPT = """
/* While a Loop runs, the thread in {name}_run calls `should_stop(data)` between trips, at most every 0.1 s.
   Anything but 0 ends the run with OPSETC_INTERRUPTED. NULL stops the calls. */
void {name}_set_interrupt({name}_context *, int (*should_stop)(void *), void *data);
"""

_STREAMS = """
/* Like {name}_run, after the work that is on `stream`, a cudaStream_t or CUstream. If all tensors are on the GPU, it
   returns at once, and their memory must last until the run has ended. A context's runs take turns on any streams.
   What fails later is returned by {name}_wait or by a later run, and a model with state then needs {name}_reset. */
int {name}_enqueue({name}_context *, const opsetc_tensor *inputs, opsetc_tensor *outputs, void *stream);

/* Waits for the queued runs. Returns 0, or the error code of one that failed. */
int {name}_wait({name}_context *);

/* How many queued runs have not ended. They end in the order in which they were queued. */
int {name}_pending({name}_context *);
"""

FUNCTIONS = ("create", "run", "error", "reset", "destroy", "describe", "profile", "set_interrupt")
STREAM_FUNCTIONS = ("enqueue", "wait", "pending")

# These would give functions that the C library or the runtime already has, such as pthread_create.
_TAKEN = ("opsetc", "aio", "argp", "cnd", "epoll", "gai", "memfd", "mtx", "pthread", "sem", "thrd", "timer", "tss")


def c_prefix(path: Path, name: str | None) -> str:
    """The prefix of a library's symbols: `name`, or the stem of its file made into an identifier."""
    if name is None:
        name = re.sub(r"^(?=\d|$)", "model_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))
    if not re.fullmatch(r"[A-Za-z_]\w*", name, flags=re.ASCII):
        raise Error(f"the name {name!r} is not a C identifier")
    return f"{name}_model" if name in _TAKEN else name


def functions_of(description: Mapping[str, Any]) -> tuple[str, ...]:
    """Libraries of earlier releases lack the later functions, and the keys that came with them."""
    common = FUNCTIONS if "has_loops" in description else FUNCTIONS[:-1]
    return common + STREAM_FUNCTIONS * ("takes_streams" in description)


def header_text(description: Mapping[str, Any], system: System) -> str:
    def port(role: str, index: int, entry: Mapping[str, Any]) -> str:
        # JSON's escapes keep a name on one line; two more keep it inside the comment.
        text = json.dumps(str(TensorInfo.from_json(entry)))[1:-1].replace("*/", "*\\/").replace("/*", "/\\*")
        return f"     {role}[{index}]  {text}\n"

    return _TEMPLATE.format(
        name=description["name"],
        target=description["target"],
        system=system.title,
        needs=system.static_needs and f" and {system.static_needs}",
        ports="".join(port(role, *item) for role in ("inputs", "outputs") for item in enumerate(description[role])),
        interrupt=_INTERRUPT.format(name=description["name"]) if "set_interrupt" in functions_of(description) else "",
        streams=_STREAMS.format(name=description["name"]) if "enqueue" in functions_of(description) else "",
        tensor=files(__package__).joinpath("tensor.h").read_text(),
        inputs=len(description["inputs"]),
        outputs=len(description["outputs"]),
    )
