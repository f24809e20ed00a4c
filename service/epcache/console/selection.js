// The files that were chosen: one model or a folder of them, the weight files that they name, and real inputs.

import { LINKS } from "./dropped_files.js";
import { some } from "./format.js";
import { emptiness, pointerFault, readModel } from "./onnx.js";

const isModel = (path) => /\.onnx$/i.test(path);
const isSamples = (path) => /\.npz$/i.test(path);
const isInputs = (path) => isSamples(path) || /(^|\/)input_\d+\.pb$/.test(path);
const baseName = (path) => path.split("/").at(-1);

function beside(model, location) {
  const parts = [...model.split("/").slice(0, -1), ...location.normalize("NFC").split(/[\\/]/)];
  return parts.filter((part) => part && part !== ".").join("/");
}

export class Selection {
  /** The name of the folder that held the files; null if they were chosen one by one. */
  folder = null;
  files = new Map();
  /** What each model's file says of it, by path. */
  models = new Map();
  /** Why a file is of no use, by path. It must be removed or replaced. */
  faults = new Map();
  /** The paths that were taken off the list. */
  removed = [];
  samples = new Map();
  calibration = new Map();
  /** What an application would name as that data: files, a folder or a zip. */
  calibrationPlaces = [];
  /** The file that was last found to have changed on the disk. */
  changedPath = null;

  clear() {
    Object.assign(this, new Selection());
  }

  /** Single files take the place of those with their names. Otherwise a model starts afresh, and other files join. */
  async add({ files, folder }) {
    const paths = [...files.keys()];
    const places = folder ? [] : paths.map((path) => this.#placeOf(path));
    if (places.length && places.every(Boolean) && this.#maySwap(places)) {
      for (const [n, path] of paths.entries()) await this.#put(places[n], files.get(path));
      this.changedPath = null;
    } else if (paths.some(isModel)) await this.#start(files, folder);
    else if (!this.name)
      throw new Error(`There is no .onnx file among these: ${some(paths, 3)}. ${folder ? LINKS : ""}`);
    else if (!this.#join(files, folder)) {
      throw new Error(`Not taken: ${some(paths, 3)}. It is no model, no .npz, and no weight file of ${this.name}.`);
    }
    if (!this.models.size) {
      const [fault] = this.faults.values();
      this.clear();
      throw new Error(fault);
    }
    for (const { path, file } of this.weights) {
      const cause = file && (await emptiness(file));
      if (!cause) continue;
      this.files.delete(path);
      this.faults.delete(path);
      throw new Error(`${path} ${cause}`);
    }
  }

  calibrateWith({ files, folder }, places) {
    const inputs = [...files].filter(([path]) => isInputs(path));
    if (!inputs.length)
      throw new Error(`There is no .npz file and no input_N.pb file in ${folder ?? some(places, 3)}.`);
    this.calibration = new Map(inputs.map(([path, file]) => [path.replace(/npz$/i, "npz"), file]));
    this.calibrationPlaces = places;
  }

  remove(path) {
    if (this.samples.delete(path)) return;
    this.removed.push(path);
    for (const byPath of [this.files, this.models, this.faults]) byPath.delete(path);
    if (!this.models.size) this.clear();
  }

  /** Of the folder, or of the model's file. */
  get name() {
    if (this.isBundle) return this.folder ?? some([...this.models.keys()], 2);
    return [...this.models.keys()][0] ?? null;
  }

  get isChat() {
    return this.models.size > 0 && [...this.files.keys()].some((path) => baseName(path) === "genai_config.json");
  }

  get isBundle() {
    return this.models.size > 1 || this.isChat;
  }

  /** Those whose name several models have say which `model` they are of. */
  get inputs() {
    const all = [...this.models].flatMap(([model, { inputs }]) => inputs.map((input) => ({ ...input, model })));
    const byName = Map.groupBy(all, ({ name }) => name);
    return all.map((input) => (byName.get(input.name).length > 1 ? input : { ...input, model: undefined }));
  }

  /** The faults of the files that would be sent, and of models that cannot be read. */
  get obstacles() {
    const { needed } = this;
    return new Map([...this.faults].filter(([path]) => isModel(path) || needed.has(path)));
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
  source(digests, { buckets, quantize }) {
    const byPath = (pairs) => Object.fromEntries([...pairs].map(([path, file]) => [path, digests.get(file)]));
    const inputs = { samples: byPath(this.samples), calibration: byPath(quantize ? this.calibration : []) };
    if (this.isBundle) return { folder: byPath(this.needed), ...inputs };
    const files = byPath(this.weights.map(({ location, file }) => [location, file]));
    const model = digests.get(this.files.get(this.name));
    // Buckets make a bundle, in which the model has the name that the command gives it too.
    return Object.keys(buckets).length
      ? { folder: { "model.onnx": model, ...files }, ...inputs }
      : { model, files, ...inputs };
  }

  /** The path of the file that one with this name is to replace, if any. */
  #placeOf(name) {
    if (this.changedPath && baseName(this.changedPath) === name && this.files.has(this.changedPath))
      return this.changedPath;
    // A lone model with the same name may well be another, which must not get this one's weights.
    if (!this.isBundle && !this.obstacles.size) return null;
    const alike = [...new Set([...this.files.keys(), ...this.missing])].filter((path) => baseName(path) === name);
    if (alike.length > 1)
      throw new Error(`${some(alike, 2)} have the same name. Drop the folder that holds the model.`);
    return alike[0];
  }

  /** Exporters use the same few names, so a model that nothing was wrong with may well be another's. */
  #maySwap(places) {
    const sound = places.filter((path) => this.models.has(path) && path !== this.changedPath);
    const question = `Put it in the place of ${some(sound, 2)} in ${this.name}? Cancel takes it as a new model.`;
    return !sound.length || confirm(question);
  }

  async #put(path, file) {
    this.files.set(path, file);
    this.faults.delete(path);
    try {
      if (isModel(path)) this.models.set(path, await readModel(path, file));
      else if (await pointerFault(file)) this.faults.set(path, `${path} ${await pointerFault(file)}`);
    } catch (error) {
      this.models.delete(path);
      this.faults.set(path, error.message);
    }
  }

  async #start(files, folder) {
    const { calibration, calibrationPlaces } = this;
    this.clear(); // first, so that a bad file does not leave the model before it chosen
    Object.assign(this, { folder, calibration, calibrationPlaces });
    for (const path of [...files.keys()].sort()) await this.#put(path, files.get(path));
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
      this.faults.delete(place);
      if (place) this.files.set(place, file);
      else samples.set(path.replace(/npz$/i, "npz"), file);
      hasWeights ||= Boolean(place);
    }
    if (samples.size) this.samples = samples;
    return hasWeights || samples.size > 0;
  }
}
