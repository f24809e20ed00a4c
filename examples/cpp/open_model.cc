// Open what epcache has compiled, with nothing but ONNX Runtime: register a plugin, pick a variant, run its self-test,
// and fall back on the CPU. docs/guides/applications.md says how to build it.
//
//   open_model FOLDER PROVIDER LIBRARY [--emulator]

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <optional>

#include "self_test.h"

namespace fs = std::filesystem;
using Json = nlohmann::json;

struct Variant {
  fs::path folder;
  Json index;
  std::string compatibility;
};

Json ReadJson(const fs::path& file) { return Json::parse(std::ifstream(file)); }

// An export lists its variants. A folder from `epcache pull`, the Hub's client or oras is just one.
std::vector<Variant> VariantsIn(const fs::path& folder, const Json& exported) {
  std::vector<Variant> variants;
  for (const auto& each : exported.value("variants", Json::array())) {
    fs::path index = folder / fs::u8path(each["index"].get<std::string>());
    if (!fs::exists(index)) continue;  // an installer may leave out the variants of other machines
    const Json& compatibility = each["compatibility"];
    variants.push_back({index.parent_path(), ReadJson(index), compatibility.is_string() ? compatibility : ""});
  }
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() == ".json" && file.path().stem().extension() == ".epcache") {
      variants.push_back({folder, ReadJson(file.path()), ""});
    }
  }
  for (const auto& each : variants) {
    if (each.index.contains("models")) throw std::runtime_error("This is a bundle, and the example opens one model.");
  }
  if (variants.empty() && exported.empty()) throw std::runtime_error("The folder has neither an export nor a pulled model.");
  return variants;
}

std::optional<Ort::ConstEpDevice> DeviceFor(const Ort::Env& env, const Json& index, bool emulator) {
  auto type = index["device"] == "npu" ? OrtHardwareDeviceType_NPU
            : index["device"] == "gpu" ? OrtHardwareDeviceType_GPU : OrtHardwareDeviceType_CPU;
  for (const auto& device : env.GetEpDevices()) {
    if (index["provider"] == device.EpName() && (emulator || device.Device().Type() == type)) return device;
  }
  return std::nullopt;
}

// Higher is better, and 0 does not load. A provider may have no opinion, and then loading tells.
int Rating(const Ort::ConstEpDevice& device, const std::string& compatibility) {
  try {
    switch (Ort::GetModelCompatibilityForEpDevices({device}, compatibility.c_str())) {
      case OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL: return 3;
      case OrtCompiledModelCompatibility_EP_SUPPORTED_PREFER_RECOMPILATION: return 2;
      case OrtCompiledModelCompatibility_EP_UNSUPPORTED: return 0;
      default: return 1;
    }
  } catch (const Ort::Exception&) {
    return 1;
  }
}

// Throws if the variant does not load, or computes something other than its source.
Ort::Session OpenVariant(Ort::Env& env, const Variant& variant, const Ort::ConstEpDevice& device) {
  auto options = [&] {
    Ort::SessionOptions made;
    made.AppendExecutionProvider_V2(env, {device}, variant.index["provider_options"].get<StringMap>());
    return made;
  };
  fs::path model = variant.folder / fs::u8path(variant.index["files"][0]["name"].get<std::string>());
  Ort::Session session(env, model.c_str(), options());
  // An application would remember the verdict for this key, driver and plugin, and test only once.
  if (const Json& name = variant.index["self_test"]; name.is_string()) {
    SelfTest(variant.folder / fs::u8path(name.get<std::string>())).Run(env, session, model, options());
    std::cout << "self-test passed\n";
  }
  return session;
}

Ort::Session Open(Ort::Env& env, const fs::path& folder, bool emulator) {
  Json manifest = fs::exists(folder / "manifest.json") ? ReadJson(folder / "manifest.json") : Json::object();
  Json exported = manifest.value("/additional_metadata/epcache"_json_pointer, Json::object());

  // Rate them all first: QNN's check can crash once one of its sessions has been freed.
  struct Candidate { Variant variant; Ort::ConstEpDevice device; std::pair<int, int> rank; };
  std::vector<Candidate> candidates;
  for (const auto& variant : VariantsIn(folder, exported)) {
    auto device = DeviceFor(env, variant.index, emulator);
    int rating = !device ? 0 : variant.compatibility.empty() ? 1 : Rating(*device, variant.compatibility);
    if (rating) candidates.push_back({variant, *device, {device->Device().Type(), rating}});  // NPU, GPU, then CPU
  }
  std::stable_sort(candidates.begin(), candidates.end(), [](auto& a, auto& b) { return a.rank > b.rank; });

  for (const auto& [variant, device, rank] : candidates) {
    std::string target = variant.index["target"];
    try {
      Ort::Session session = OpenVariant(env, variant, device);
      std::cout << "running on " << target << "\n";
      return session;
    } catch (const std::exception& error) {
      std::cerr << target << " is not used: " << error.what() << "\n";
    }
  }
  if (!exported["source"].is_object()) throw std::runtime_error("No variant works here, and there is no source.");
  fs::path source = folder / exported["source"]["folder"].get<std::string>() / "model.onnx";
  Ort::Session session(env, source.c_str(), Ort::SessionOptions());
  std::cout << "running on cpu\n";
  return session;
}

int main(int count, char** arguments) try {
  if (count < 4) throw std::runtime_error("Usage: open_model FOLDER PROVIDER LIBRARY [--emulator]");
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  try {
    env.RegisterExecutionProviderLibrary(arguments[2], fs::absolute(arguments[3]).native());
  } catch (const Ort::Exception& error) {
    std::cerr << "The plugin does not load: " << error.what() << "\n";
  }
  bool emulator = count > 4 && std::string(arguments[4]) == "--emulator";
  Ort::Session session = Open(env, fs::absolute(arguments[1]), emulator);
  for (const auto& name : session.GetInputNames()) std::cout << "input " << name << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
