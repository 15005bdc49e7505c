// Runs model.wasm in Node.js or a browser.
//
//   const model = await open(manifest, wasm, weights); // model.json as an object, and the two files' bytes
//   const [scores] = model.run(new Float32Array(...)); // dense typed arrays, of any number of samples
//   const [{ data, shape }] = model.run({ data: ids, shape: [1, 12] }); // if it has symbolic dimensions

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

  const WORDS = 18; // of a tensor with its shape: the address, the rank and the sizes
  const count = (shape) => shape.reduce((a, b) => a * b, 1);

  function runShaped(inputs) {
    const table = new BigInt64Array(WORDS * (inputs.length + manifest.outputs.length));
    manifest.inputs.forEach((tensor, at) => {
      const { data, shape } = inputs[at];
      if (!(data instanceof ARRAYS[tensor.dtype]) || shape?.length !== tensor.shape.length)
        throw new TypeError(`${tensor.name} must be { data: ${ARRAYS[tensor.dtype].name}, shape: [${tensor.shape.join(", ")}] }`);
      if (data.length !== count(shape)) throw new RangeError(`${tensor.name} has the wrong number of elements`);
      table.set([shape.length, ...shape].map(BigInt), WORDS * at + 1);
    });
    const held = [place(table.byteLength, table)], early = [];
    try {
      if (Number.isInteger(manifest.switch)) {
        const flag = place(1, Uint8Array.of(inputs[manifest.switch].data[0]));
        early.push(flag);
        new DataView(exports.memory.buffer).setUint32(held[0] + 8 * WORDS * manifest.switch, flag, true);
      }
      if (own("shapes")(held[0])) throw failure();
      new Uint8Array(table.buffer).set(bytes(held[0], table.byteLength));
      const outputs = manifest.outputs.map((tensor, at) => {
        const shape = Array.from(table.subarray(WORDS * (inputs.length + at) + 2).subarray(0, tensor.shape.length), Number);
        return { data: new ARRAYS[tensor.dtype](count(shape)), shape };
      });
      [...inputs, ...outputs].forEach(({ data }, at) => {
        held.push(place(data.byteLength, at < inputs.length && data));
        table[WORDS * at] = BigInt(held.at(-1));
      });
      bytes(held[0], table.byteLength).set(new Uint8Array(table.buffer));
      if (own("call_shaped")(model, held[0])) throw failure();
      outputs.forEach(({ data }, at) => new Uint8Array(data.buffer).set(bytes(held[1 + inputs.length + at], data.byteLength)));
      return outputs;
    } finally {
      [...held, ...early].forEach((address) => exports.free(address));
    }
  }

  function run(...inputs) {
    if (inputs.length !== manifest.inputs.length) throw new TypeError(`the model takes ${manifest.inputs.length} inputs`);
    if (Object.keys(manifest.dims ?? {}).length) return runShaped(inputs);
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
