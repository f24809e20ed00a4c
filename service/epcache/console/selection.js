// The files that were dropped: one model, the weight files that it names, and sample inputs.

import { readModel } from "./onnx.js";

const baseName = (path) => path.normalize("NFC").split(/[\\/]/).at(-1);
const endsIn = (pattern) => (file) => pattern.test(file.name);

export class Selection {
  file = null;
  model = null;
  #others = new Map();

  /** A model starts afresh. Other files join the one that is there. */
  async add(files) {
    const models = files.filter(endsIn(/\.onnx$/i)).filter(({ name }) => !name.startsWith("._"));
    if (models.length > 1) throw new Error(`Choose one model at a time, not ${models.length}.`);
    if (!models.length && !this.file) {
      const advice = files.some(endsIn(/\.(zip|tar|t?gz|bz2)$/i)) ? " Unpack the archive first." : "";
      throw new Error(`None of these is an .onnx file.${advice}`);
    }
    if (models.length) {
      const model = await readModel(models[0]);
      if (new Set(model.weightFiles.map(baseName)).size < model.weightFiles.length) {
        throw new Error("Two of its weight files have the same name in different folders. Use `epcache compile`.");
      }
      [this.file, this.model, this.#others] = [models[0], model, new Map()];
    }
    for (const file of files) if (file !== this.file) this.#others.set(baseName(file.name), file);
  }

  /** Pairs of the model's own path for a file, and the file if it is here. */
  get weights() {
    return this.model.weightFiles.map((path) => [path, this.#others.get(baseName(path))]);
  }

  get samples() {
    return [...this.#others.values()].filter(endsIn(/\.npz$/)).map((file) => [file.name, file]);
  }

  get needed() {
    return [this.file, ...[...this.weights, ...this.samples].map(([, file]) => file)];
  }

  get unused() {
    const needed = new Set(this.needed);
    return [...this.#others.values()].filter((file) => !needed.has(file));
  }
}
