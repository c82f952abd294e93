"""The ES module that loads a library for WebAssembly, and its types."""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from opsetc.dtypes import TABLE, storage_type

_TYPES = """\
// A model compiled by opsetc for {target}.

/** In row-major order. Elements of bool, and of types under 8 bits, take a byte each; f16 and bf16 are raw bits. */
export interface Tensor<Data> {{
  data: Data;
  shape: readonly number[];
}}

export interface Inputs {{
{inputs}}}

export interface Outputs {{
{outputs}}}

export interface Port {{
  name: string;
  dtype: string;
  /** A dynamic size is its name, or null if it has none. */
  shape: readonly (number | string | null)[];
  labels?: readonly (string | number)[];
}}

export interface Model {{
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** How many it runs on, the caller's included. */
  readonly threads: number;
  /** The results are the caller's to keep. `outputs` gives tensors to fill, for some or all of them. */
  run(inputs: Inputs, outputs?: Partial<Outputs>): Outputs;
  /** Puts the model's variables back to their initial values, which empties a cache. */
  reset(): void;
  /** Ends its workers, and lets go of its memory. */
  close(): void;
}}

export interface Options {{
  /** By default, the .wasm beside this module. In Node, a string may be a path. */
  source?: string | URL | Response | PromiseLike<Response> | ArrayBuffer | ArrayBufferView;
  /** The most to use. A page that is not cross-origin isolated has one. */
  threads?: number;
}}

/** Each model has memory, state and threads of its own. */
export function create(options?: Options): Promise<Model>;
"""


def array_type(dtype: str) -> str:
    """JavaScript's typed array for those elements."""
    stored = {"bool": "uint8", "float16": "uint16"}.get(dtype, storage_type(dtype))
    return f"{'Big' * stored.endswith('int64')}{stored.capitalize()}Array"


def element_types(description: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What the loader needs to know of each type among the inputs and outputs."""
    dtypes = sorted({port["dtype"] for port in (*description["inputs"], *description["outputs"])})
    return {x: {"array": array_type(x), "code": TABLE[x][1], "bits": TABLE[x][2]} for x in dtypes}


def module_text(file_name: str) -> str:
    """It reads the model's names from the .wasm, so none of them is ever code."""
    url = quote(file_name, errors="surrogateescape")
    return files(__package__).joinpath("loader.mjs").read_text().replace('"./model.wasm"', f'"./{url}"')


def types_text(description: Mapping[str, Any]) -> str:
    def member(port: Mapping[str, Any], is_input: bool) -> str:
        data = array_type(port["dtype"]) + " | Uint8ClampedArray" * (is_input and port["dtype"] == "uint8")
        shape = json.dumps(port["shape"]).replace("*/", "*\\/")
        return f"  /** {port['dtype']} {shape} */\n  {json.dumps(port['name'])}: Tensor<{data}>;\n"

    members = {role: "".join(member(x, role == "inputs") for x in description[role]) for role in ("inputs", "outputs")}
    return _TYPES.format(target=description["target"], **members)
