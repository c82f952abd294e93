// Runs a library for WebAssembly in Node. It takes the arguments of runner.c, for one library, and answers its requests
// FEED, RUN and RESET. The others are the tuner's, which does not run here.
import { readSync, writeSync } from "node:fs";
import { setFlagsFromString } from "node:v8";
import { Worker } from "node:worker_threads";

import { create } from "./loader.mjs";

const FEED = 1, RUN = 2, RESET = 3, BAD_ARGUMENT = 1, FIRST_UNUSABLE = 100;

const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

function take(data) {
  for (let at = 0, count; at < data.byteLength; at += count)
    if (!(count = readSync(0, bytesOf(data).subarray(at, at + 2 ** 30)))) process.exit();
  return data;
}

function put(data) {
  for (let at = 0; at < data.byteLength; ) at += writeSync(1, bytesOf(data).subarray(at, at + 2 ** 30));
}

const takeNumbers = (count) => Array.from(take(new BigInt64Array(count)), Number);
const putNumbers = (...numbers) => put(BigInt64Array.from(numbers, BigInt));

function putError(code, message) {
  const text = Buffer.from(message);
  process.exitCode = 1;
  putNumbers(code, text.length);
  put(text);
}

function takeLayout({ dtype }) {
  const shape = takeNumbers(takeNumbers(3)[2]), count = shape.reduce((product, size) => product * size, 1);
  return { data: new globalThis[model.description.elements[dtype].array](count), shape };
}

function run() {
  const [, count] = takeNumbers(2), ports = model.outputs.slice(0, count);
  const given = ports.flatMap((port) => (takeNumbers(1)[0] ? [[port.name, takeLayout(port)]] : []));
  let results;
  try {
    results = model.run(Object.fromEntries(inputs), Object.fromEntries(given));
  } catch (error) {
    if (typeof error.code !== "number") throw error; // after a trap, the context is of no more use
    return putError(error.code, error.message);
  }
  putNumbers(0);
  for (const { data, shape } of ports.map((port) => results[port.name])) {
    putNumbers(shape.length, ...shape);
    put(data);
  }
}

if (parseInt(process.versions.node) === 20) setFlagsFromString("--experimental-wasm-relaxed-simd");
const [, threads, , source] = process.argv.slice(2), inputs = new Map();
const model = await create({ source, threads: Number(threads) || undefined }).catch((error) => {
  putError(FIRST_UNUSABLE, error.message.replace(`${source}: `, `Node ${process.versions.node}: `));
  process.exit();
});
// A loop may never end, and then nothing else would notice that the parent has.
const watcher = `setInterval(() => process.ppid === ${process.ppid} || process.kill(process.pid, "SIGKILL"), 500)`;
if (model.description.has_loops) new Worker(watcher, { eval: true, stdout: true, stderr: true }).unref();
putNumbers(0);
for (;;) {
  const [request] = takeNumbers(1);
  if (request === FEED) {
    const port = model.inputs[takeNumbers(1)[0]], tensor = takeLayout(port);
    take(tensor.data);
    inputs.set(port.name, tensor);
  } else if (request === RUN) {
    run();
  } else if (request === RESET) {
    takeNumbers(1);
    model.reset();
    putNumbers(0);
  } else {
    putError(BAD_ARGUMENT, "the requests are damaged");
    process.exit();
  }
}
