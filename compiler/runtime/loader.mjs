// Runs a model that opsetc compiled to WebAssembly, in a browser or in Node. Its types are in the .d.mts beside it.

const FORMAT_VERSION = 1;
const BAD_ARGUMENT = 1, OUT_OF_MEMORY = 3;
const WEIGHTS_AT = 2 << 20, MOST_PAGES = 2 ** 16 - 1;
const TENSOR_BYTES = 40; // of an opsetc_tensor
const isNode = typeof process === "object" && Boolean(process.versions?.node) && process.type !== "renderer";
const nodeModule = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);
const failure = (Kind, code, message) => Object.assign(new Kind(message), { code });
const decoded = (bytes) => new TextDecoder().decode(bytes.slice()); // it refuses shared memory

export async function create({ source = new URL("./model.wasm", import.meta.url), threads } = {}) {
  if (threads !== undefined && !(Number.isInteger(threads) && threads >= 1 && threads <= 1024))
    throw new RangeError(`the number of threads must be from 1 to 1024, not ${threads}`);
  const file = new Reader(await chunksOf(await source), typeof source === "string" || source instanceof URL ? source : "the model");
  try {
    const { sections, description, memoryImport, weightBytes } = await readSections(file);
    const wanted = threads ?? description.threads ?? Math.min(await cores(), description.scheduled_threads);
    const count = (isNode || globalThis.crossOriginIsolated) ? Math.min(wanted, description.useful_threads) : 1;
    const memory = newMemory(memoryImport, count > 1);
    const [module] = await Promise.all([
      compile(sections, description, file.name),
      file.fill(new Uint8Array(memory.buffer, WEIGHTS_AT, weightBytes)),
    ]);
    // Each instance sets the module's data afresh, so all are made before any code runs.
    const started = await Promise.allSettled(Array.from({ length: count - 1 }, () => startWorker(module, memory)));
    const workers = started.flatMap((x) => x.value ?? []), idle = [...workers]; // fewer give the same results
    const milliseconds = () => performance.timeOrigin + performance.now();
    const hand_to_worker = (...job) => idle.pop().postMessage(job);
    try {
      const { exports } = await WebAssembly.instantiate(module, { env: { memory, milliseconds, hand_to_worker } });
      return new Model(exports, memory, description, workers);
    } catch (error) {
      endAll(workers);
      throw error;
    }
  } finally {
    file.close();
  }
}

// Reading the file. The weights are its last section, and go straight into memory while the engine compiles the rest.

async function chunksOf(source) {
  if (source instanceof ArrayBuffer) source = new Uint8Array(source);
  if (ArrayBuffer.isView(source)) return [new Uint8Array(source.buffer, source.byteOffset, source.byteLength)].values();
  if (typeof source === "string" || source instanceof URL) {
    if (isNode && !/^(https?|data|blob):/.test(source)) {
      const path = /^file:/.test(source) ? new URL(source) : source;
      return (await nodeModule("fs")).createReadStream(path, { highWaterMark: 1 << 20 })[Symbol.asyncIterator]();
    }
    source = await fetch(source);
  }
  if (!(source instanceof Response)) throw new TypeError("the source must be a URL, a path, a Response or bytes");
  if (!source.ok) throw new Error(`${source.url}: cannot load the model: HTTP status ${source.status}`);
  const reader = source.body.getReader();
  return { next: () => reader.read(), return: () => reader.cancel().catch(() => {}) };
}

class Reader {
  #chunks;
  #rest = new Uint8Array();

  constructor(chunks, name) {
    this.#chunks = chunks;
    this.name = name;
  }

  async fill(bytes) {
    for (let at = 0; at < bytes.length; ) {
      if (!this.#rest.length) this.#rest = (await this.#chunks.next()).value;
      if (!this.#rest) throw new Error(`${this.name}: the file is truncated, or not one that opsetc compiled`);
      const piece = this.#rest.subarray(0, bytes.length - at);
      bytes.set(piece, at);
      at += piece.length;
      this.#rest = this.#rest.subarray(piece.length);
    }
    return bytes;
  }

  take(count) {
    return this.fill(new Uint8Array(count));
  }

  /** The bytes of a number in LEB128. */
  async number() {
    const bytes = [];
    do bytes.push(...(await this.take(1)));
    while (bytes.at(-1) & 128);
    return bytes;
  }

  close() {
    this.#chunks.return?.();
  }
}

const numberEnd = (bytes) => bytes.findIndex((byte) => byte < 128) + 1;
const numberOf = (bytes) => [...bytes.slice(0, numberEnd(bytes))].reduceRight((sum, byte) => sum * 128 + (byte & 127), 0);

async function readSections(file) {
  const sections = [await file.take(8)];
  if (decoded(sections[0]) !== "\0asm\x01\0\0\0") throw new Error(`${file.name}: not a WebAssembly file`);
  let description, memoryImport;
  for (;;) {
    const [id] = await file.take(1), size = await file.number();
    if (id !== 0) {
      const body = await file.take(numberOf(size));
      sections.push(Uint8Array.of(id, ...size), body);
      if (id === 2) memoryImport = body.subarray(numberEnd(body) + "\x03env\x06memory\x02".length);
      continue;
    }
    const length = await file.number(), name = decoded(await file.take(numberOf(length)));
    const rest = numberOf(size) - length.length - numberOf(length);
    if (name === ".weights" && description) return { sections, description, memoryImport, weightBytes: rest };
    const body = await file.take(rest);
    if (name === ".opsetc") description = JSON.parse(decoded(body));
    if (description?.format_version > FORMAT_VERSION) throw new Error(`${file.name}: it needs the .mjs that was saved with it`);
  }
}

/** `limits` are those of the module's import: flags, then the fewest pages. One flag says that the memory is shared. */
function newMemory(limits, shared) {
  if (shared) limits[0] |= 2;
  const initial = numberOf(limits.subarray(1));
  for (let maximum = MOST_PAGES; ; maximum >>= 1) {
    try {
      return new WebAssembly.Memory({ initial, maximum, shared });
    } catch (error) {
      if (maximum >> 1 < initial) throw error; // a phone may refuse to set so many addresses aside
    }
  }
}

async function compile(sections, { target }, name) {
  const bytes = new Uint8Array(sections.reduce((sum, x) => sum + x.length, 0));
  sections.reduce((at, x) => (bytes.set(x, at), at + x.length), 0);
  try {
    return await WebAssembly.compile(bytes);
  } catch (cause) {
    const needs = target === "wasm32" ? "SIMD" : "relaxed SIMD, which the target wasm32 does without";
    throw new Error(`${name}: this engine cannot compile it; it needs ${needs} (${cause.message})`, { cause });
  }
}

// Threads

async function cores() {
  return globalThis.navigator?.hardwareConcurrency ?? (isNode ? (await nodeModule("os")).availableParallelism() : 1);
}

// As text, so that it needs no file of its own and a bundler leaves it alone. It gets the module, and then its one job.
const WORKER = `(port) => {
  let exports;
  port.onmessage = ({ data }) => {
    if (exports) {
      exports.__stack_pointer.value = data[2];
      return exports.work(data[0], data[1]);
    }
    const env = { memory: data.memory, milliseconds: () => performance.timeOrigin + performance.now(), hand_to_worker() {} };
    exports = new WebAssembly.Instance(data.module, { env }).exports;
    port.postMessage(0);
  };
}`;

async function startWorker(module, memory) {
  const url = isNode ? null : URL.createObjectURL(new Blob([`(${WORKER})(self)`], { type: "text/javascript" }));
  const apart = { eval: true, execArgv: [], stdout: true, stderr: true }; // joining the program's would unblock its pipes
  const worker = isNode
    ? new (await nodeModule("worker_threads")).Worker(`(${WORKER})(require("worker_threads").parentPort)`, apart)
    : new Worker(url);
  await new Promise((resolve, reject) => {
    if (isNode) worker.once("message", resolve).once("error", reject);
    else Object.assign(worker, { onmessage: resolve, onerror: reject });
    worker.postMessage({ module, memory });
  }).finally(() => url && URL.revokeObjectURL(url));
  worker.unref?.(); // so that Node can exit
  return worker;
}

const endAll = (workers) => workers.forEach((worker) => worker.terminate());
const forgotten = new FinalizationRegistry(endAll);

// Running

const kindOf = (value) => Object.prototype.toString.call(value).slice(8, -1);
const ALSO_TAKEN = { uint8: "Uint8ClampedArray", float16: "Float16Array" };
const quoted = (ports) => ports.map(({ name }) => `'${name}'`).join(", ") || "none";

/** The values of `given` in the order of `ports`, each of which may go by its name or by an alias. */
function inOrder(role, ports, given) {
  if (kindOf(given) !== "Object") throw failure(TypeError, BAD_ARGUMENT, `the ${role}s must be an object by name, not ${kindOf(given)}`);
  const ordered = [];
  for (const [name, tensor] of Object.entries(given)) {
    const index = ports.findIndex((port) => port.name === name || port.aliases?.includes(name));
    if (index < 0) throw failure(TypeError, BAD_ARGUMENT, `there is no ${role} '${name}' (the ${role}s are ${quoted(ports)})`);
    if (index in ordered) throw failure(TypeError, BAD_ARGUMENT, `'${ports[index].name}' is given twice, under two of its names`);
    ordered[index] = tensor;
  }
  return ports.map((port, index) => (role === "output" && !ordered[index] ? null : checked(role, port, ordered[index])));
}

function checked(role, port, tensor) {
  const refuse = (Kind, fault) => {
    throw failure(Kind, BAD_ARGUMENT, `${role} '${port.name}' ${fault}`);
  };
  if (tensor === undefined) refuse(TypeError, "is missing");
  if (!tensor?.data || !Array.isArray(tensor.shape)) refuse(TypeError, "must be { data, shape }");
  const { data, shape } = tensor;
  if (![port.array, ALSO_TAKEN[port.dtype]].includes(kindOf(data)))
    refuse(TypeError, `is ${port.dtype}, so its data must be a ${port.array}, not ${kindOf(data)}`);
  const fits = (size, axis) => Number.isSafeInteger(size) && size >= 0 && (typeof port.shape[axis] !== "number" || size === port.shape[axis]);
  if (shape.length !== port.shape.length || ![...shape].every(fits))
    refuse(RangeError, `must have the shape [${port.shape.map((size) => size ?? "?")}], but has [${shape}]`);
  if (data.length !== countOf(shape)) refuse(RangeError, `has ${data.length} elements, but its shape [${shape}] needs ${countOf(shape)}`);
  return tensor;
}

const countOf = (shape) => shape.reduce((product, size) => product * size, 1);
const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

class Model {
  #live; // null once it is closed
  #ports;

  constructor(exports, memory, description, workers) {
    const call = (name, ...words) => exports[`${description.name}_${name}`](...words) >>> 0;
    const ports = (role) => description[role].map((port) => ({ ...port, ...description.elements[port.dtype] }));
    exports._initialize();
    this.#live = { exports, memory, workers, call, context: call("create", workers.length + 1) };
    if (!this.#live.context) throw failure(Error, OUT_OF_MEMORY, this.#message());
    this.#ports = { inputs: ports("inputs"), outputs: ports("outputs") };
    Object.assign(this, { inputs: description.inputs, outputs: description.outputs, threads: workers.length + 1, description });
    forgotten.register(this, workers);
  }

  run(inputs = {}, outputs = {}) {
    const { exports, memory, call, context } = this.#open(), ports = this.#ports;
    const fed = inOrder("input", ports.inputs, inputs), given = inOrder("output", ports.outputs, outputs);
    const tensors = [...fed, ...given], all = [...ports.inputs, ...ports.outputs];
    // One block holds the opsetc_tensors, and then the shape and the data of each.
    let size = tensors.length * TENSOR_BYTES;
    const take = (bytes) => (size = Math.ceil(size / 64) * 64 + bytes) - bytes;
    const places = tensors.map((x) => x && [take(8 * x.shape.length), take(x.data.byteLength)]);
    const block = size < 2 ** 32 ? exports.allocate(size) >>> 0 : 0;
    if (!block) throw failure(RangeError, OUT_OF_MEMORY, `out of memory for ${size} bytes`);
    try {
      const bytes = new Uint8Array(memory.buffer, block, size).fill(0, 0, tensors.length * TENSOR_BYTES);
      const view = new DataView(memory.buffer, block, size);
      tensors.forEach((tensor, i) => {
        if (!tensor) return;
        const [shapeAt, dataAt] = places[i], { code, bits } = all[i];
        const words = [block + dataAt, 1, 0, tensor.shape.length, code | (bits << 8) | (1 << 16), block + shapeAt];
        words.forEach((word, k) => view.setUint32(i * TENSOR_BYTES + 4 * k, word, true));
        tensor.shape.forEach((length, axis) => view.setBigInt64(shapeAt + 8 * axis, BigInt(length), true));
        if (i < fed.length) bytes.set(bytesOf(tensor.data), dataAt);
      });
      const first = block + fed.length * TENSOR_BYTES, code = call("run", context, block, first);
      if (code) throw failure(RangeError, code, this.#message());
      return this.#results(first, given);
    } finally {
      exports.release(block);
    }
  }

  #results(first, given) {
    const { buffer } = this.#live.memory, results = {}; // a run that takes more memory replaces the buffer
    this.#ports.outputs.forEach((port, i) => {
      const [dataAt, , , rank, , shapeAt] = new Uint32Array(buffer, first + i * TENSOR_BYTES, 6);
      const shape = Array.from(new BigInt64Array(buffer, shapeAt, rank), Number);
      const value = given[i] ?? { data: new globalThis[port.array](countOf(shape)), shape };
      bytesOf(value.data).set(new Uint8Array(buffer, dataAt, value.data.byteLength));
      for (const name of [port.name, ...(port.aliases ?? [])]) // an assignment would not do for the name __proto__
        Object.defineProperty(results, name, { value, enumerable: name === port.name, writable: true, configurable: true });
    });
    return results;
  }

  reset() {
    const { call, context } = this.#open();
    call("reset", context);
  }

  close() {
    endAll(this.#live?.workers ?? []);
    this.#live = null;
  }

  #open() {
    if (!this.#live) throw new Error("the model is closed");
    return this.#live;
  }

  #message() {
    const { memory, call, context } = this.#live, at = call("error", context);
    const text = new Uint8Array(memory.buffer, at, 1024);
    return decoded(text.subarray(0, text.indexOf(0)));
  }
}
