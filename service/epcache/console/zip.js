// Unpack a zip in the browser, so that its files can be listed and hashed like any others.

const END = 0x06054b50;
const END_64_LOCATOR = 0x07064b50;
const ENTRY = 0x02014b50;
const IN_64_BITS = 0xffffffff;
const STORED = 0;
const DEFLATED = 8;
const MAX_UNPACKED_BYTES = 16 * 2 ** 30;
const CRC_TABLE = Int32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});

class Unsupported extends Error {}

async function part(file, start, size) {
  const view = new DataView(await file.slice(start, start + size).arrayBuffer());
  return {
    size: view.byteLength,
    u16: (at) => view.getUint16(at, true),
    u32: (at) => view.getUint32(at, true),
    u64: (at) => Number(view.getBigUint64(at, true)),
    text: (at, length) => new TextDecoder().decode(new Uint8Array(view.buffer, at, length)),
  };
}

async function centralDirectory(file) {
  const tail = await part(file, Math.max(file.size - 66_000, 0), 66_000); // a comment may follow the end record
  let at = tail.size - 22;
  while (tail.u32(at) !== END) at--;
  if (at < 20 || tail.u32(at - 20) !== END_64_LOCATOR) return part(file, tail.u32(at + 16), tail.u32(at + 12));
  const end = await part(file, tail.u64(at - 12), 56);
  return part(file, end.u64(48), end.u64(40));
}

function* entriesOf(directory) {
  const { u16, u32, u64, text } = directory;
  for (let at = 0; at < directory.size; at += 46 + u16(at + 28) + u16(at + 30) + u16(at + 32)) {
    if (u32(at) !== ENTRY) throw new RangeError();
    let extra = at + 46 + u16(at + 28);
    const places = [u32(at + 24), u32(at + 20), u32(at + 42)];
    if (places.includes(IN_64_BITS)) while (u16(extra) !== 1) extra += 4 + u16(extra + 2);
    let wide = 0;
    const [size, packedSize, start] = places.map((value) =>
      value === IN_64_BITS ? u64(extra + 4 + 8 * wide++) : value,
    );
    const path = text(at + 46, u16(at + 28)).replaceAll("\\", "/");
    yield { path, size, packedSize, start, isEncrypted: u16(at + 8) & 1, method: u16(at + 10), crc: u32(at + 16) };
  }
}

/** Passes an entry's bytes on, and fails unless they have its size and its checksum. */
function checking(entry) {
  let crc = -1;
  let size = 0;
  return new TransformStream({
    transform(bytes, next) {
      if ((size += bytes.length) > entry.size) throw new RangeError();
      let sum = crc;
      for (let n = 0; n < bytes.length; n++) sum = CRC_TABLE[(sum ^ bytes[n]) & 255] ^ (sum >>> 8);
      crc = sum;
      next.enqueue(bytes);
    },
    flush() {
      if (size !== entry.size || ~crc >>> 0 !== entry.crc) throw new RangeError();
    },
  });
}

async function unpack(file, entry) {
  if (entry.isEncrypted) throw new Unsupported("has a password");
  if (![STORED, DEFLATED].includes(entry.method)) throw new Unsupported("is packed by a method that browsers lack");
  const header = await part(file, entry.start, 30);
  const start = entry.start + 30 + header.u16(26) + header.u16(28);
  const packed = file.slice(start, start + entry.packedSize).stream();
  const bytes = entry.method === STORED ? packed : packed.pipeThrough(new DecompressionStream("deflate-raw"));
  const pieces = [];
  // A blob may go to the disk, so no file is in memory whole.
  await bytes
    .pipeThrough(checking(entry))
    .pipeTo(new WritableStream({ write: (each) => pieces.push(new Blob([each])) }));
  return new Blob(pieces);
}

/**
 * Resolves to pairs of a path and its content, for the paths that are `wanted`. Each content is a copy, whose
 * `isCurrent()` resolves to whether the zip still has the same checksums.
 */
export async function unzip(file, wanted) {
  const list = async () => [...entriesOf(await centralDirectory(file))];
  try {
    const all = await list();
    const isCurrent = () =>
      list().then(
        (now) => JSON.stringify(now) === JSON.stringify(all),
        () => false,
      );
    const entries = all.filter(({ path }) => !path.endsWith("/") && wanted(path));
    if (entries.reduce((sum, { size }) => sum + size, 0) > MAX_UNPACKED_BYTES)
      throw new Unsupported("holds over 16 GiB");
    const files = [];
    for (const entry of entries) files.push([entry.path, Object.assign(await unpack(file, entry), { isCurrent })]);
    return files;
  } catch (error) {
    if (error instanceof Unsupported) throw new Error(`${file.name} ${error.message}. Unpack it, and drop the folder.`);
    throw new Error(
      `${file.name} is damaged or cut short, or the browser has no room for it. Try its unpacked folder.`,
    );
  }
}
