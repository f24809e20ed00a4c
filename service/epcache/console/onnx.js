// Read an ONNX file's inputs and weight files in the browser, skipping over its weights.

const WINDOW = 1 << 18;
const MAX_DEPTH = 32;
const TYPES = "? float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64".split(" ");
TYPES[16] = "bfloat16";

class CutShort extends RangeError {}

class Reader {
  #start = 0;
  #bytes = new Uint8Array();

  constructor(file) {
    this.file = file;
  }

  /** A protobuf message's fields: `value` for an integer, `start` and `end` for anything with a length. */
  async *fields({ start, end }) {
    let at = start;
    const varint = () => {
      let value = 0;
      for (let scale = 1; scale < 2 ** 70 && at < end; scale *= 128) {
        const byte = this.#bytes[at++ - this.#start];
        value += (byte & 127) * scale;
        if (byte < 128) return value;
      }
      throw at === this.file.size ? new CutShort() : new RangeError();
    };
    while (at < end) {
      await this.#load(at, Math.min(at + 20, end));
      const tag = varint();
      const field = { number: Math.floor(tag / 8), start: 0, end: 0 };
      if (tag % 8 === 0) field.value = varint();
      else {
        const length = tag % 8 === 2 ? varint() : { 1: 8, 5: 4 }[tag % 8];
        Object.assign(field, { start: at, end: (at += length) });
      }
      if (!field.number || Number.isNaN(at)) throw new RangeError();
      if (at > end) throw end === this.file.size ? new CutShort() : new RangeError();
      yield field;
    }
  }

  async *all(message, ...numbers) {
    for await (const field of this.fields(message)) if (numbers.includes(field.number)) yield field;
  }

  async first(message, number) {
    return message && (await this.all(message, number).next()).value;
  }

  async text(message, number) {
    const field = await this.first(message, number);
    if (!field) return "";
    await this.#load(field.start, field.end);
    return new TextDecoder().decode(this.#bytes.subarray(field.start - this.#start, field.end - this.#start));
  }

  async #load(start, end) {
    if (start >= this.#start && end <= this.#start + this.#bytes.length) return;
    this.#bytes = new Uint8Array(await this.file.slice(start, Math.max(end, start + WINDOW)).arrayBuffer());
    this.#start = start;
  }
}

/** Names that say only that a dimension is free, as in ep_context/signature.py. */
const PLACEHOLDER =
  /^([^\p{L}\p{N}]*((none|null|nil|nan|n\/a|unk|unknown|undefined|dyn|dynamic|any|variable)[^\p{L}\p{N}]*)?|\s*-\d+\s*)$/iu;

/** Each of a shape's dimensions is a size, a name, or "" for neither. The shape is null if its rank is unknown. */
async function readValue(reader, value) {
  const tensor = await reader.first(await reader.first(value, 2), 1);
  const described = await reader.first(tensor, 2);
  const shape = described ? [] : null;
  for await (const dimension of described ? reader.all(described, 1) : []) {
    const size = (await reader.first(dimension, 1))?.value;
    shape.push(size < 2 ** 53 ? size : (await reader.text(dimension, 2)).replace(PLACEHOLDER, ""));
  }
  const element = (await reader.first(tensor, 1))?.value;
  const type = tensor ? (TYPES[element] ?? `type ${element}`) : "not a tensor";
  return { name: await reader.text(value, 1), type, shape, isTensor: Boolean(tensor) };
}

// By kind of message, the fields that can lead to a tensor.
const INSIDE = {
  model: { 7: "graph", 25: "function" },
  function: { 7: "node" },
  graph: { 1: "node", 5: "tensor", 15: "sparse" },
  node: { 5: "attribute" },
  attribute: { 5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse" },
  sparse: { 1: "tensor", 2: "tensor" },
  tensor: { 13: "entry" },
};

async function findWeightFiles(reader, message, kind, found, depth) {
  if (depth > 3 * MAX_DEPTH + 4) throw new RangeError();
  for await (const field of reader.fields(message)) {
    const inner = INSIDE[kind][field.number];
    if (inner === "entry") {
      if ((await reader.text(field, 1)) === "location") found.add(await reader.text(field, 2));
    } else if (inner) await findWeightFiles(reader, field, inner, found, depth + 1);
  }
}

async function read(file) {
  const reader = new Reader(file);
  const whole = { start: 0, end: file.size };
  const inputs = [];
  let hasOutput = false;
  const constants = new Set();
  // A file may have its graph in several pieces, which protobuf joins.
  for await (const graph of reader.all(whole, 7)) {
    for await (const field of reader.fields(graph)) {
      if (field.number === 5) constants.add(await reader.text(field, 8));
      if (field.number === 11) inputs.push(await readValue(reader, field));
      if (field.number === 12) hasOutput = true;
    }
  }
  if (!hasOutput) throw new RangeError();
  const weightFiles = new Set();
  await findWeightFiles(reader, whole, "model", weightFiles, 0);
  return { inputs: inputs.filter(({ name }) => !constants.has(name)), weightFiles: [...weightFiles] };
}

/** Says so if a file only stands for one that Git has not fetched. */
export async function pointerFault(file) {
  const isPointer = file.size < 1024 && /^version https:\/\/git-lfs/.test(await file.text());
  return isPointer && "is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.";
}

/** Why a file is of no use whatever it should hold, or nothing. */
export const emptiness = async (file) => (file.size ? pointerFault(file) : "is empty. Export or download it again.");

async function causeOf(error, file) {
  const head = await file.slice(0, 64).text();
  if (head.startsWith("PK")) return "is a zip, such as PyTorch saves, and not an ONNX model. Export it to ONNX.";
  if (head.trimStart().startsWith("<")) return "is a web page, and not an ONNX model. Download the raw file.";
  // Each exporter writes the IR version first.
  if (error instanceof CutShort && head.startsWith("\x08")) return "is cut short. Copy or download it again.";
  return "is not an ONNX model.";
}

export async function readModel(name, file) {
  try {
    return await read(file);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    throw new Error(`${name} ${(await emptiness(file)) || (await causeOf(error, file))}`);
  }
}
