// SHA-256 (FIPS 180-4), piece by piece. The browser's own needs HTTPS, and the whole file in memory.

const isPrime = (number) => Array.from({ length: number - 2 }, (_, n) => n + 2).every((divisor) => number % divisor);
const PRIMES = Array.from({ length: 310 }, (_, n) => n + 2).filter(isPrime);
const fraction = (root) => (root % 1) * 2 ** 32;
const ROUND_CONSTANTS = Int32Array.from(PRIMES, (prime) => fraction(Math.cbrt(prime)));
const BLOCK_BYTES = 64;
const rotate = (word, bits) => (word >>> bits) | (word << (32 - bits));

function compress(state, words, view, at) {
  for (let n = 0; n < 16; n++) words[n] = view.getInt32(at + 4 * n);
  for (let n = 16; n < 64; n++) {
    const early = words[n - 15];
    const late = words[n - 2];
    const mixedEarly = rotate(early, 7) ^ rotate(early, 18) ^ (early >>> 3);
    const mixedLate = rotate(late, 17) ^ rotate(late, 19) ^ (late >>> 10);
    words[n] = words[n - 16] + mixedEarly + words[n - 7] + mixedLate;
  }
  // Unpacking the array would take several times as long.
  let a = state[0],
    b = state[1],
    c = state[2],
    d = state[3],
    e = state[4],
    f = state[5],
    g = state[6],
    h = state[7];
  for (let n = 0; n < 64; n++) {
    const choice = (e & f) ^ (~e & g);
    const first = (h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + ROUND_CONSTANTS[n] + words[n]) | 0;
    const second = ((rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c))) | 0;
    ((h = g), (g = f), (f = e), (e = (d + first) | 0));
    ((d = c), (c = b), (b = a), (a = (first + second) | 0));
  }
  ((state[0] += a), (state[1] += b), (state[2] += c), (state[3] += d));
  ((state[4] += e), (state[5] += f), (state[6] += g), (state[7] += h));
}

export class Sha256 {
  size = 0;
  #state = Int32Array.from(PRIMES.slice(0, 8), (prime) => fraction(Math.sqrt(prime)));
  #words = new Int32Array(64);
  #rest = new Uint8Array();

  update(bytes) {
    const joined = new Uint8Array(this.#rest.length + bytes.length);
    joined.set(this.#rest);
    joined.set(bytes, this.#rest.length);
    const view = new DataView(joined.buffer);
    const end = joined.length - (joined.length % BLOCK_BYTES);
    for (let at = 0; at < end; at += BLOCK_BYTES) compress(this.#state, this.#words, view, at);
    this.#rest = joined.slice(end);
    this.size += bytes.length;
  }

  /** In hexadecimal. Nothing can be added afterwards. */
  finish() {
    const padding = new Uint8Array(BLOCK_BYTES - ((this.size + 8) % BLOCK_BYTES) + 8);
    padding[0] = 0x80;
    new DataView(padding.buffer).setBigUint64(padding.length - 8, BigInt(this.size) * 8n);
    this.update(padding);
    return Array.from(this.#state, (word) => (word >>> 0).toString(16).padStart(8, "0")).join("");
  }
}
