// The reading side of packing.py. A two-dimensional array comes back as a list of its rows.

export async function unpack(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const headerLength = new DataView(buffer).getUint32(0, true);
  const header = new TextDecoder().decode(new Uint8Array(buffer, 4, headerLength));

  function restore(value) {
    if (value?.$array) return readArray(buffer, 4 + headerLength + value.start, value);
    if (value && typeof value === "object") {
      for (const key in value) value[key] = restore(value[key]);
    }
    return value;
  }
  return restore(JSON.parse(header));
}

function readArray(buffer, start, { $array, shape }) {
  const Type = { uint8: Uint8Array, float32: Float32Array }[$array];
  const length = shape.reduce((product, size) => product * size);
  const flat = new Type(buffer.slice(start, start + length * Type.BYTES_PER_ELEMENT));
  if (shape.length === 1) return flat;
  // Each row of bytes comes as its difference from the row before, modulo 256.
  if (Type === Uint8Array) for (let i = shape[1]; i < length; i++) flat[i] += flat[i - shape[1]];
  return Array.from({ length: shape[0] }, (_, i) =>
    flat.subarray(i * shape[1], (i + 1) * shape[1]),
  );
}
