// Calls an exported wasm kernel with nothing of the farm: node run_wasm.js FOLDER
// It reads each input from NAME.bin, and writes each output there.
const fs = require("node:fs");

const folder = process.argv[2];
const manifest = JSON.parse(fs.readFileSync(`${folder}/kernel.json`));
const { exports: wasm } = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync(`${folder}/kernel.wasm`)));

const bytes = (arg) => arg.shape.reduce((a, b) => a * b, Number(arg.dtype.match(/\d+/)) / 8);
const addresses = manifest.args.map((arg) => wasm.malloc(bytes(arg)) >>> 0);
const view = (at) => new Uint8Array(wasm.memory.buffer, addresses[at], bytes(manifest.args[at]));

manifest.args.forEach((arg, at) => arg.role === "in" && view(at).set(fs.readFileSync(`${arg.name}.bin`)));
wasm[manifest.entry](...addresses);
manifest.args.forEach((arg, at) => arg.role === "out" && fs.writeFileSync(`${arg.name}.bin`, view(at)));
