// Runs model.wasm in Node.js or a browser.
//
//   const model = await open(manifest, wasm, weights); // model.json as an object, and the two files' bytes
//   const [scores] = model.run(new Float32Array(...)); // dense typed arrays, of any number of samples

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array,
  float16: Uint16Array, bfloat16: Uint16Array, uint32: Uint32Array, int32: Int32Array,
  uint64: BigUint64Array, int64: BigInt64Array, float32: Float32Array, float64: Float64Array,
};

const elements = (tensor, batch) => tensor.shape.reduce((a, b) => a * b, tensor.batch_axis === null ? 1 : batch);

export async function open(manifest, wasm, weights) {
  const { exports } = (await WebAssembly.instantiate(wasm)).instance;
  const own = (name) => exports[`${manifest.name}_${name}`];
  const bytes = (address, length) => new Uint8Array(exports.memory.buffer, address, length);
  const failure = () => {
    const text = bytes(own("error")() >>> 0);
    return new Error(new TextDecoder().decode(text.subarray(0, text.indexOf(0))));
  };
  const place = (length, array) => {
    const address = length < 2 ** 32 ? exports.malloc(length) >>> 0 : 0;
    if (!address) throw new RangeError(`no room for ${length} bytes`);
    if (array) bytes(address, length).set(new Uint8Array(array.buffer ?? array, array.byteOffset, length));
    return address;
  };
  const model = own("open_memory")(place(weights.byteLength, weights), weights.byteLength, 0);
  if (!model) throw failure();

  function run(...inputs) {
    if (inputs.length !== manifest.inputs.length) throw new TypeError(`the model takes ${manifest.inputs.length} inputs`);
    const leader = manifest.inputs.findIndex((tensor) => tensor.batch_axis !== null && elements(tensor, 1));
    const batch = leader < 0 ? 1 : Math.floor(inputs[leader].length / elements(manifest.inputs[leader], 1));
    manifest.inputs.forEach((tensor, at) => {
      if (!(inputs[at] instanceof ARRAYS[tensor.dtype])) throw new TypeError(`${tensor.name} must be a ${ARRAYS[tensor.dtype].name}`);
      if (inputs[at].length !== elements(tensor, batch)) throw new RangeError(`${tensor.name} has the wrong number of elements`);
    });
    const outputs = manifest.outputs.map((tensor) => new ARRAYS[tensor.dtype](elements(tensor, batch)));
    const held = [];
    try {
      for (const array of inputs) held.push(place(array.byteLength, array));
      for (const array of outputs) held.push(place(array.byteLength));
      held.push(place(4 * held.length, Uint32Array.from(held)));
      if (own("call")(model, BigInt(batch), held.at(-1))) throw failure();
      outputs.forEach((array, at) => new Uint8Array(array.buffer).set(bytes(held[inputs.length + at], array.byteLength)));
      return outputs;
    } finally {
      held.forEach((address) => exports.free(address));
    }
  }
  return { run };
}
