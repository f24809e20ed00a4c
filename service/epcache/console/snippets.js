// Lines to copy. Every name in them is quoted for the language that will read it.

import { address, token } from "./api.js";

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const python = JSON.stringify; // of strings, numbers, lists and dictionaries
const PLUGINS = { OpenVINOExecutionProvider: "onnxruntime_ep_openvino", QNNExecutionProvider: "onnxruntime_qnn" };

export function curlLines(tar) {
  const credentials = token.get() ? ' -H "Authorization: Bearer $EPCACHE_TOKEN"' : "";
  return `curl --fail-with-body${credentials} -o result.tar \\\n  ${shell(address(tar))}\ntar xf result.tar`;
}

/** Starts from the source, and falls back to it. */
export function sessionLines(source, build) {
  const given = { server: address("/").slice(0, -1), target: build.target };
  for (const name of ["dims", "shapes", "options", "cpu"])
    if (Object.keys(build[name] ?? {}).length) given[name] = build[name];
  if (build.precision) given.precision = build.precision;
  if (build.tolerance != null) given.tolerance = build.tolerance;
  if (build.verify === "load") given.verify = "load";
  if (build.require) given.require = build.require;
  const rest = Object.entries(given).map(([name, value]) => `    ${name}=${python(value)},\n`);
  const remark = token.get() ? "  # the token comes from EPCACHE_TOKEN" : "";
  return `import epcache_client\n\nsession = epcache_client.session(${remark}\n    ${python(source)},\n${rest.join("")})`;
}

/** Opens the downloaded files with a stock ONNX Runtime. */
export function runtimeLines(model, { provider, device, provider_options: options }) {
  const plugin = PLUGINS[provider];
  const isQnn = plugin === "onnxruntime_qnn";
  // QNN's emulator is listed as a CPU.
  const ofDevice =
    isQnn || !plugin ? "" : ` and d.ep_metadata["ov_device"].startswith(${python(device.toUpperCase())})`;
  return [
    "import onnxruntime as ort",
    ...(plugin ? [`import ${plugin} as plugin`] : []),
    "",
    `name = ${python(provider)}`,
    `ort.register_execution_provider_library(name, ${plugin ? "plugin.get_library_path()" : '"path/of/the/plugin.so"'})`,
    `devices = [d for d in ort.get_ep_devices() if d.ep_name == name${ofDevice}]`,
    `chosen = ${python(options)}`,
    ...(isQnn ? ['chosen["backend_path"] = plugin.get_qnn_htp_path()'] : []),
    "options = ort.SessionOptions()",
    "options.add_provider_for_devices(devices[:1], chosen)",
    `session = ort.InferenceSession(${python(model)}, options)`,
  ].join("\n");
}
