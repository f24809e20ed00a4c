// Hash the chosen files, and upload only those that the server asks for.

import { upload } from "./api.js";
import { fill, h } from "./dom.js";
import { size } from "./format.js";
import { Sha256 } from "./sha256.js";

const firstDigests = new WeakMap();
const changed = (name, advice = "Choose the file again.") =>
  Object.assign(new Error(`${name} has changed or gone since you chose it. ${advice}`), { changedPath: name });

export class Sending {
  digests = new Map();
  #files;
  #stopping = new AbortController();
  #bar = h("progress", { "aria-label": "Upload" });
  #figure = h("span", { class: "dim" });

  /** `files` are pairs of a name and a file. */
  constructor(files) {
    this.#files = files;
    this.element = [
      this.#bar,
      this.#figure,
      h("button", { type: "button", onclick: () => this.#stopping.abort() }, "Stop"),
    ];
  }

  /** Reads every file again, since one that was overwritten must not pass for what it was. */
  async hash() {
    for (const isCurrent of new Set(this.#files.map(([, file]) => file.isCurrent))) {
      if (isCurrent && !(await isCurrent())) throw changed("The zip", "Choose it again.");
    }
    await this.#each("Read", this.#files, async (name, file, show) => {
      const digest = await this.#digestOf(name, file, show);
      if (digest !== (firstDigests.get(file) ?? digest)) throw changed(name);
      firstDigests.set(file, digest);
      this.digests.set(file, digest);
    });
  }

  /** Resolves to what `submit` does, once the server has the files that it lacks. */
  async withUploads(submit) {
    try {
      return await submit();
    } catch (error) {
      if (error.code !== "missing_uploads") throw error;
      const missing = new Set(error.missing);
      const files = this.#files.filter(([, file]) => missing.delete(this.digests.get(file)));
      await this.#each("Uploaded", files, async (name, file, show) => {
        if ((await upload(name, file, show, this.#stopping.signal)) !== this.digests.get(file)) throw changed(name);
      });
      return submit();
    }
  }

  async #digestOf(name, file, show) {
    const hash = new Sha256();
    const { signal } = this.#stopping;
    let shownAt = performance.now();
    async function write(bytes) {
      hash.update(bytes);
      if (performance.now() - shownAt < 100) return;
      show(hash.size);
      await new Promise((resolve) => (document.hidden ? resolve() : setTimeout(resolve))); // lets the page draw
      shownAt = performance.now();
    }
    try {
      await file.stream().pipeTo(new WritableStream({ write }), { signal });
    } catch {
      throw signal.aborted ? new Error("The upload was stopped.") : changed(name);
    }
    if (hash.size !== file.size) throw changed(name);
    return hash.finish();
  }

  async #each(verb, files, work) {
    const total = files.reduce((sum, [, file]) => sum + file.size, 0);
    let done = 0;
    const show = (more) => fill(this.#figure, `${verb} ${size((this.#bar.value = done + more))} of ${size(total)}`);
    this.#bar.max = total || 1;
    for (const [name, file] of files) {
      if (this.#stopping.signal.aborted) throw new Error("The upload was stopped.");
      show(0);
      await work(name, file, show);
      done += file.size;
    }
  }
}
