// Times one model on one runtime, for wasm.py.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { setTimeout } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const job = JSON.parse(process.argv[2]);
const tensors = (make) =>
  Object.fromEntries(
    Object.entries(job.inputs).map(([name, x]) => [name, make(new globalThis[x.array](new Uint8Array(readFileSync(x.file)).buffer), x)]),
  );

const runtimes = {
  async opsetc() {
    const net = await (await import(pathToFileURL(job.model))).create({ threads: 1 });
    const inputs = tensors((data, { shape }) => ({ data, shape }));
    return () => net.run(inputs);
  },
  async "onnxruntime-web"() {
    const ort = createRequire(`${job.peers}/`)("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(readFileSync(job.model), { logSeverityLevel: 3 });
    const inputs = tensors((data, { dtype, shape }) => new ort.Tensor(dtype, data, shape));
    return () => session.run(inputs);
  },
};

const now = () => performance.now() / 1e3;
const start = now(), run = await runtimes[job.runtime](), results = await run(), first = now() - start;
await setTimeout(100); // V8 optimises hot functions on another thread
let fastest = Infinity;
for (let runs = 0, end = now() + job.seconds; runs < 3 || now() < end; runs++) {
  const before = now();
  await run();
  fastest = Math.min(fastest, now() - before);
}
const outputs = Object.entries(results).map(([name, { data }], i) => {
  const file = `${job.folder}/output${i}.bin`;
  writeFileSync(file, Float64Array.from(data, Number));
  return { name, file };
});
console.log(JSON.stringify({ first, run: fastest, outputs }));
