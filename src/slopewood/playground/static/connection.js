// Asking Python. A connection's `send` takes a request and promises the bytes of the reply.
// That promise is rejected when Python cannot be reached.

import { uniqueName } from "./dom.js";

// The playground's server names its route in the page. Elsewhere the notebook carries messages.
export function connect(model, signal) {
  const route = document.querySelector("meta[name=slopewood-route]")?.content;
  return route ? overHttp(route) : overNotebook(model, signal);
}

function overHttp(route) {
  async function send(request) {
    const response = await fetch(route, { method: "POST", body: JSON.stringify(request) });
    if (!response.ok) throw new Error(response.statusText);
    return response.arrayBuffer();
  }
  return { send, advice: "If you stopped it, run “slopewood playground” again." };
}

function overNotebook(model, signal) {
  const waiting = new Map();
  const receive = ({ id }, [bytes]) => waiting.get(id)?.(bytes);
  model.on("msg:custom", receive);
  signal.addEventListener("abort", () => model.off("msg:custom", receive));

  async function send(request) {
    const id = uniqueName();
    const reply = new Promise((resolve) => waiting.set(id, resolve));
    try {
      await model.send({ id, ...request }); // marimo rejects this if the message did not arrive.
      return await reply;
    } finally {
      waiting.delete(id);
    }
  }
  return { send, advice: "If it was restarted, open the address that it printed." };
}

// Decode what `_pack` in page.py wrote. A two-dimensional array comes back as a list of its rows.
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

function readArray(buffer, start, { $array, shape, isDelta }) {
  const Type = { uint8: Uint8Array, float32: Float32Array }[$array];
  const length = shape.reduce((product, size) => product * size);
  const flat = new Type(buffer.slice(start, start + length * Type.BYTES_PER_ELEMENT));
  if (shape.length === 1) return flat;
  // A row of bytes can come as its difference from the row before, modulo 256.
  if (isDelta) for (let i = shape[1]; i < length; i++) flat[i] += flat[i - shape[1]];
  return Array.from({ length: shape[0] }, (_, i) =>
    flat.subarray(i * shape[1], (i + 1) * shape[1]),
  );
}
