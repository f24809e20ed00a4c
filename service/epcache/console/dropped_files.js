// Turn whatever was dropped or chosen into files with paths.

import { unzip } from "./zip.js";

export const LINKS =
  "A browser leaves the links out of a folder, and a snapshot in the Hugging Face cache has only links. " +
  "Copy it with `cp -rL` and drop the copy, or give it to `epcache compile`.";
const MAX_FILES = 100_000;
// What systems, Git and the Hugging Face Hub leave in a folder.
const JUNK =
  /(^|\/)(\._[^/]*|__macosx|\.ds_store|thumbs\.db|desktop\.ini|\$recycle\.bin|\.git|\.cache\/huggingface)(\/|$)/i;
const isWanted = (path) => !JUNK.test(path);
const called = (object, method) => new Promise((resolve, reject) => object[method](resolve, reject));

async function walk(entry, path, found) {
  if (!isWanted(path)) return;
  if (found.length > MAX_FILES) throw new Error(`The folder has over ${MAX_FILES} files. Drop the model's own folder.`);
  if (entry.isFile) return found.push([path, await called(entry, "file")]);
  const reader = entry.createReader();
  for (let batch; (batch = await called(reader, "readEntries")).length;) {
    for (const each of batch) await walk(each, `${path}/${each.name}`, found);
  }
}

/** Call it during the event: afterwards the browser tells nothing. */
export async function dropped({ items }) {
  const files = [...items].filter(({ kind }) => kind === "file");
  const found = [];
  for (const [entry, file] of files.map((item) => [item.webkitGetAsEntry(), item.getAsFile()])) {
    if (entry?.isDirectory) await walk(entry, entry.name, found);
    else found.push([file.name, file]);
  }
  if (files.length && !found.length) throw noFiles();
  return found;
}

export const chosen = ({ files }) => [...files].map((file) => [file.webkitRelativePath || file.name, file]);
export const noFiles = () => new Error(`The browser shows no file in that folder. ${LINKS}`);

/** Resolves to the files by path, with zips unpacked, and the name of the one folder that held them all, if one did. */
export async function unpacked(given) {
  let pairs = [];
  for (const [path, file] of given.filter(([path]) => isWanted(path))) {
    const isLoose = !path.includes("/");
    if (isLoose && /\.(tar|t?gz|bz2|xz|zst|7z|rar)$/i.test(path)) {
      throw new Error(`The page opens only zips. Unpack ${path}, and drop the folder.`);
    }
    if (!isLoose || !/\.zip$/i.test(path)) pairs.push([path, file]);
    else
      pairs = pairs.concat(
        (await unzip(file, isWanted)).map(([inner, each]) => [`${path.slice(0, -4)}/${inner}`, each]),
      );
  }
  pairs = pairs.map(([path, file]) => [path.normalize("NFC").replaceAll("/./", "/"), file]);
  if (given.length && !pairs.length) throw new Error("That holds no file but those that a system leaves behind.");
  let folder = null;
  for (let top; (top = pairs[0]?.[0].match(/^[^/]*\//)?.[0]) && pairs.every(([path]) => path.startsWith(top));) {
    folder = top.slice(0, -1);
    pairs = pairs.map(([path, file]) => [path.slice(top.length), file]);
  }
  return { files: new Map(pairs), folder };
}
