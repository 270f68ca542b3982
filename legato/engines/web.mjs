// Runs models on onnxruntime-web for adapters.py: a line of JSON in, a line of JSON out.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, dirname, join } from "node:path";
import { createInterface } from "node:readline";

const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const answer = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);
console.log = console.error;

// The package is looked for as from the working directory, and then on NODE_PATH.
async function load() {
  const require = createRequire(join(process.cwd(), "index.js"));
  const folder = dirname(require.resolve("onnxruntime-web/wasm"));
  const ort = await import(join(folder, "ort.wasm.bundle.min.mjs"));
  ort.env.logLevel = "fatal";
  ort.env.wasm.numThreads = 1;
  ort.env.wasm.wasmBinary = readFileSync(join(folder, "ort-wasm-simd-threaded.wasm"));
  return ort;
}

async function run(ort, { path, inputs }) {
  const options = { executionProviders: ["wasm"], logSeverityLevel: 4 };
  const weights = `${path}.data`;
  if (existsSync(weights)) {
    options.externalData = [{ path: basename(weights), data: readFileSync(weights) }];
  }
  const session = await ort.InferenceSession.create(readFileSync(path), options);
  try {
    const feeds = Object.fromEntries(inputs.map(({ name, type, dims, file }) => {
      const bytes = Uint8Array.from(readFileSync(file));
      return [name, new ort.Tensor(type, new ARRAYS[type](bytes.buffer), dims)];
    }));
    const results = await session.run(feeds);
    return session.outputNames.map((name, index) => {
      const { type, dims, data } = results[name];
      const file = `${path}.output${index}`;
      writeFileSync(file, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
      return { type, dims, file };
    });
  } finally {
    await session.release();
  }
}

const failure = (error) => ({ error: String(error) });
const ort = await load().catch((error) => void answer(failure(error.message.split("\n")[0])));
if (ort) {
  answer({ version: ort.env.versions.web });
  for await (const line of createInterface({ input: process.stdin })) {
    answer(await run(ort, JSON.parse(line)).then((outputs) => ({ outputs }), failure));
  }
}
