// What was proven of an artifact, and by what.

const PROVERS = {
  provider: "the provider itself, on the build machine's hardware",
  emulator: "the provider's emulator, not a real device",
  openvino: "the openvino runtime, not ONNX Runtime's plugin",
};
const figure = (value) => (value && value < 0.001 ? value.toExponential(1) : Number(value.toPrecision(2)));

export function proofText({ verified, by, reason, samples, errors, tolerance }) {
  if (verified === "none") return `Nothing was proven: ${reason}.`;
  const worst = Math.max(0, ...Object.values(errors));
  const claim =
    verified === "outputs"
      ? `It loads, and its outputs match the source's on ${samples ? "sample" : "generated"} inputs ` +
        `(largest error ${figure(worst)}, tolerance ${figure(tolerance)}).`
      : "It loads. Its outputs were not compared.";
  return `${claim} Proven by ${PROVERS[by]}.${reason ? ` Note: ${reason}.` : ""}`;
}
