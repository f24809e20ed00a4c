// The files that were chosen: one model or a folder of them, the weight files that they name, and sample inputs.

import { some } from "./format.js";
import { emptiness, readModel } from "./onnx.js";

const isModel = (path) => /\.onnx$/i.test(path);
const isSamples = (path) => /\.npz$/i.test(path);
const baseName = (path) => path.split("/").at(-1);

function beside(model, location) {
  const parts = [...model.split("/").slice(0, -1), ...location.normalize("NFC").split(/[\\/]/)];
  return parts.filter((part) => part && part !== ".").join("/");
}

export class Selection {
  /** Of the model's file, or of the folder. */
  name = null;
  files = new Map();
  /** What each model's file says of it, by path. */
  models = new Map();
  samples = new Map();

  clear() {
    Object.assign(this, new Selection());
  }

  /** A model starts afresh. Other files join what is there. */
  async add({ files, folder }) {
    const paths = [...files.keys()];
    if (paths.some(isModel)) await this.#start(files, folder);
    else if (!this.name) throw new Error(`There is no .onnx file among these: ${some(paths, 3) || "none"}.`);
    else if (!this.#join(files, folder)) {
      throw new Error(`Not taken: ${some(paths, 3)}. It is no model, no .npz, and no weight file of ${this.name}.`);
    }
    for (const { path, file } of this.weights) {
      const cause = file && (await emptiness(file));
      if (cause && this.files.delete(path)) throw new Error(`${path} ${cause}`);
    }
  }

  remove(path) {
    if (this.samples.delete(path)) return;
    this.files.delete(path);
    this.models.delete(path);
    if (!this.models.size) this.clear();
    else if (!this.isBundle) this.name = [...this.models.keys()][0];
  }

  get isBundle() {
    return this.models.size > 1;
  }

  get inputs() {
    const all = [...this.models.values()].flatMap(({ inputs }) => inputs);
    return [...new Map(all.map((input) => [JSON.stringify(input), input])).values()];
  }

  /** Each has the `location` that its model spells, its `path` among the files, and the `file` if it is here. */
  get weights() {
    return [...this.models].flatMap(([model, { weightFiles }]) =>
      weightFiles.map((location) => {
        const path = beside(model, location);
        return { location, path, file: this.files.get(path) };
      }),
    );
  }

  get missing() {
    return [...new Set(this.weights.filter(({ file }) => !file).map(({ path }) => path))];
  }

  /** The files that go to the server, by path, without the samples. A bundle carries all of its folder. */
  get needed() {
    const read = new Set([...this.models.keys(), ...this.weights.map(({ path }) => path)]);
    return new Map([...this.files].filter(([path]) => this.isBundle || read.has(path)));
  }

  /** The fields that name the files in a request, given each one's digest. */
  source(digests) {
    const byPath = (pairs) => Object.fromEntries([...pairs].map(([path, file]) => [path, digests.get(file)]));
    const samples = byPath(this.samples);
    if (this.isBundle) return { folder: byPath(this.needed), samples };
    const files = byPath(this.weights.map(({ location, file }) => [location, file]));
    return { model: digests.get(this.files.get(this.name)), files, samples };
  }

  async #start(files, folder) {
    this.clear(); // first, so that a bad file does not leave the model before it chosen
    const models = new Map();
    for (const path of [...files.keys()].filter(isModel).sort())
      models.set(path, await readModel(path, files.get(path)));
    Object.assign(this, { files, models, name: models.size > 1 ? (folder ?? "models") : [...models.keys()][0] });
    const read = new Set(this.weights.map(({ path }) => path));
    const others = new Map([...files].filter(([path]) => !isModel(path) && !read.has(path)));
    // A folder of models is carried over as it is.
    if (!this.isBundle || !folder) this.#join(others, folder, new Set(this.missing));
  }

  /** Takes samples, and files in place of the `wanted` weight files. Returns whether there were any. */
  #join(files, folder, wanted = new Set(this.weights.map(({ path }) => path))) {
    const byName = Map.groupBy(wanted, baseName);
    const samples = new Map();
    let hasWeights = false;
    for (const [path, file] of files) {
      const alike = byName.get(baseName(path)) ?? [];
      const inFolder = alike.filter((each) => `/${each}`.endsWith(`/${folder}/${path}`) || each === path);
      const [place, rival] = inFolder.length ? inFolder : alike;
      if (rival) throw new Error(`${some(alike, 2)} have the same name. Drop the folder that holds the model.`);
      if (!place && !isSamples(path)) continue;
      if (this.files.get(path) === file) this.files.delete(path);
      if (place) this.files.set(place, file);
      else samples.set(path.replace(/npz$/i, "npz"), file);
      hasWeights ||= Boolean(place);
    }
    if (samples.size) this.samples = samples;
    return hasWeights || samples.size > 0;
  }
}
