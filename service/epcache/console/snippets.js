// Lines to copy. Every name in them is quoted for the language that will read it.

import { address, token } from "./api.js";

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const python = (value) => (value === true ? "True" : JSON.stringify(value));
const CLIENT_OPTIONS = `target dims shapes buckets ranges fix quantize max_error prompt_window context_length attention
  options cpu precision tolerance memory_budget require keep_failed`.split(/\s+/);
const isSet = (value) =>
  value != null && value !== false && (typeof value !== "object" || Object.keys(value).length > 0);

/** Unpacks a tar into a new folder. */
export function curlLines(tar, folder) {
  const credentials = token.get() ? ' -H "Authorization: Bearer ${EPCACHE_TOKEN:?set it to your token}"' : "";
  const [place, archive] = [shell(`./${folder}`), shell(`./${folder}.tar`)];
  return [
    `curl --fail${credentials} -o ${archive} \\`,
    `  ${shell(address(tar))} &&`,
    `mkdir -p ${place} && tar xf ${archive} -C ${place}`,
  ].join("\n");
}

/** `bundle` takes a folder, so files that were chosen one by one are first copied into one. */
function gatheringLines(folder, paths) {
  return [
    `for path in ${python(paths)}:`,
    `    copy = os.path.join(${python(folder)}, path)`,
    "    os.makedirs(os.path.dirname(copy), exist_ok=True)",
    "    shutil.copy2(path, copy)",
    "",
  ];
}

/** Calls `session` or `bundle`, which start from the source, and fall back to it. */
export function clientLines({ name, isFolder, loosePaths, omit, calibration }, build, key) {
  const [call, variable] = isFolder ? ["bundle", "folder"] : ["session", "session"];
  const source = loosePaths ? `models-${key.slice(0, 8)}` : name;
  const imports = [(token.get() || loosePaths) && "import os", loosePaths && "import shutil"].filter(Boolean);
  const given = [
    ["server", python(address("/").slice(0, -1))],
    ...(token.get() ? [["token", 'os.environ["EPCACHE_TOKEN"]']] : []),
    ...CLIENT_OPTIONS.filter((name) => isSet(build[name])).map((name) => [name, python(build[name])]),
    ...(omit.length ? [["omit", python(omit)]] : []),
    ...(build.quantize ? [["calibration", python(calibration)]] : []),
    ...(build.verify === "load" ? [["verify", '"load"']] : []),
  ];
  return [
    "# Needs epcache-client, onnxruntime and the provider's plugin. A path is from the current folder.",
    "# On a machine that the target does not fit, it says why and uses the source.",
    ...(imports.length ? [...imports, ""] : []),
    "import epcache_client",
    "",
    ...(loosePaths ? gatheringLines(source, loosePaths) : []),
    `${variable} = epcache_client.${call}(`,
    `    ${python(source)},`,
    ...given.map(([name, value]) => `    ${name}=${value},`),
    ")",
    `print(${variable}.epcache)`,
  ].join("\n");
}

/** Opens the downloaded files with a stock ONNX Runtime. `vendors` are as the server lists them. */
export function runtimeLines(folder, model, { target, provider, device, provider_options: options }, vendors) {
  const plugin = vendors.find((each) => each.provider === provider);
  const ofDevice = plugin?.kind_key
    ? ` and d.ep_metadata[${python(plugin.kind_key)}].startswith(${python(device.toUpperCase())})`
    : "";
  const library = plugin ? "plugin.get_library_path()" : 'os.environ["PLUGIN_LIBRARY"]';
  const exit = (text) => `    raise SystemExit(${python(text)})`;
  return [
    plugin ? `# Needs: pip install onnxruntime ${plugin.distribution}` : "# Needs the plugin's path in PLUGIN_LIBRARY.",
    "import os",
    "",
    'os.environ["ORT_DISABLE_TELEMETRY"] = "1"',
    "import onnxruntime as ort",
    ...(plugin ? [`import ${plugin.package} as plugin`] : []),
    "",
    `model = ${python(`${folder}/${model}`)}`,
    "if not os.path.exists(model):",
    exit(`Run the curl lines here first, or unpack the download into the folder ${folder}.`),
    `name = ${python(provider)}`,
    `ort.register_execution_provider_library(name, ${library})`,
    `devices = [d for d in ort.get_ep_devices() if d.ep_name == name${ofDevice}]`,
    "if not devices:",
    exit(`${provider} finds no ${device.toUpperCase()} on this machine. ${plugin?.needs ?? ""}`.trim()),
    `chosen = ${python(options)}`,
    ...Object.entries(plugin?.library_options ?? {}).map(
      ([name, find]) => `chosen[${python(name)}] = plugin.${find}()`,
    ),
    "options = ort.SessionOptions()",
    "options.add_provider_for_devices(devices[:1], chosen)",
    "try:",
    "    session = ort.InferenceSession(model, options, enable_fallback=False)",
    "except Exception as error:",
    `    raise SystemExit(${python(`It was compiled for ${target}, and does not load on this machine: `)} + str(error))`,
  ].join("\n");
}
