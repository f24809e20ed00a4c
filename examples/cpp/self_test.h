// Run an artifact's self-test: a zip of inputs, the source's outputs, and tolerances. docs/reference/proofs.md has the format.
#pragma once

#include <onnxruntime_cxx_api.h>
#include <zip.h>

#include <cmath>
#include <cstring>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <protozero/pbf_reader.hpp>

using StringMap = std::unordered_map<std::string, std::string>;

class SelfTest {
 public:
  explicit SelfTest(const std::filesystem::path& file)
      : zip_(zip_open(file.u8string().c_str(), ZIP_RDONLY, nullptr), zip_discard) {
    if (!zip_) throw std::runtime_error("its self-test cannot be read");
  }

  // Throws unless every output is within its tolerance.
  void Run(Ort::Env& env, Ort::Session& session, const std::filesystem::path& model, Ort::SessionOptions options) {
    if (!Has("model.onnx")) return Compare(session);
    // The model draws random numbers, so the test has a graph of its own that takes them as inputs.
    options.AddConfigEntry("ep.context_file_path", model.u8string().c_str());
    options.AddConfigEntry("session.model_external_initializers_file_folder_path", model.parent_path().u8string().c_str());
    std::string graph = Read("model.onnx");
    Ort::Session own(env, graph.data(), graph.size(), options);
    Compare(own);
  }

 private:
  struct Tensors {
    std::vector<std::string> names;
    std::vector<Ort::Value> values;

    std::vector<const char*> Names() const {
      std::vector<const char*> pointers;
      for (const auto& name : names) pointers.push_back(name.c_str());
      return pointers;
    }
  };

  void Compare(Ort::Session& session) {
    const auto described = nlohmann::json::parse(Read("self_test.json"));
    for (const auto& [folder, data_set] : described["data_sets"].items()) {
      Tensors inputs = ReadTensors(folder + "/input_"), wanted = ReadTensors(folder + "/output_");
      auto found = session.Run({}, inputs.Names().data(), inputs.values.data(), inputs.values.size(),
                               wanted.Names().data(), wanted.values.size());
      for (size_t i = 0; i < found.size(); ++i) {
        const auto& rule = data_set["outputs"][wanted.names[i]];
        double error = Error(found[i], wanted.values[i], rule["comparison"]);
        if (!(error <= rule["tolerance"].get<double>())) {
          throw std::runtime_error("it fails its self-test: " + wanted.names[i] + " is off by " + std::to_string(error));
        }
      }
    }
  }

  // For numbers, the RMS of the difference over the RMS of what is wanted. For labels, the share that differ.
  static double Error(const Ort::Value& found, const Ort::Value& wanted, const nlohmann::json& how) {
    auto own = found.GetTensorTypeAndShapeInfo(), info = wanted.GetTensorTypeAndShapeInfo();
    auto type = info.GetElementType();
    if (own.GetElementType() != type || own.GetShape() != info.GetShape()) return INFINITY;
    size_t count = info.GetElementCount(), width = count ? wanted.GetTensorSizeInBytes() / count : 0;
    bool is_float = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT || type == ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE;
    bool are_labels = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL || (!is_float && width > 2);
    double limit = how["is_half"] && how["is_generated"] ? 0.9 * 65504 : 1e30, squared_error = 0, squared_size = 0;
    for (size_t i = 0; i < count; ++i) {
      if (are_labels) {
        auto at = [&](const Ort::Value& value) { return value.GetTensorData<char>() + i * width; };
        squared_error += std::memcmp(at(found), at(wanted), width) != 0;
      } else if (double right = At(wanted, type, i); std::abs(right) < limit) {  // and no NaN, and no mask's filling
        squared_error += std::pow(At(found, type, i) - right, 2);
        squared_size += right * right;
      }
    }
    if (are_labels || !count) return count ? squared_error / count : 0;
    return std::sqrt(squared_error / count) / std::max({std::sqrt(squared_size / count), 1e-6, how["floor"].get<double>()});
  }

  static double At(const Ort::Value& value, ONNXTensorElementDataType type, size_t i) {
    switch (type) {
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return value.GetTensorData<float>()[i];
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return value.GetTensorData<double>()[i];
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return value.GetTensorData<Ort::Float16_t>()[i].ToFloat();
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8: return value.GetTensorData<int8_t>()[i];
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return value.GetTensorData<uint8_t>()[i];
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16: return value.GetTensorData<int16_t>()[i];
      case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: return value.GetTensorData<uint16_t>()[i];
      default: throw std::runtime_error("its self-test has an output of an unknown type");
    }
  }

  // Each file is a TensorProto, of which a self-test uses the fields dims, data_type, name and raw_data.
  Tensors ReadTensors(const std::string& prefix) {
    Tensors tensors;
    for (std::string file; Has(file = prefix + std::to_string(tensors.names.size()) + ".pb");) {
      std::string message = Read(file), name, data;
      std::vector<int64_t> shape;
      int type = 0;
      for (protozero::pbf_reader field(message); field.next();) {
        switch (field.tag()) {
          case 1: shape.push_back(field.get_int64()); break;
          case 2: type = field.get_int32(); break;
          case 8: name = field.get_string(); break;
          case 9: data = field.get_bytes(); break;
          default: field.skip();
        }
      }
      auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(),
                                            static_cast<ONNXTensorElementDataType>(type));
      if (value.GetTensorSizeInBytes() != data.size()) throw std::runtime_error("its self-test is damaged");
      data.copy(value.GetTensorMutableData<char>(), data.size());
      tensors.names.push_back(name);
      tensors.values.push_back(std::move(value));
    }
    return tensors;
  }

  bool Has(const std::string& name) { return zip_name_locate(zip_.get(), name.c_str(), 0) >= 0; }

  std::string Read(const std::string& name) {
    zip_stat_t entry;
    std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen(zip_.get(), name.c_str(), 0), zip_fclose);
    if (!file || zip_stat(zip_.get(), name.c_str(), 0, &entry)) throw std::runtime_error("its self-test lacks " + name);
    std::string content(entry.size, '\0');
    if (zip_fread(file.get(), content.data(), entry.size) != static_cast<zip_int64_t>(entry.size)) {
      throw std::runtime_error("its self-test is damaged");
    }
    return content;
  }

  std::unique_ptr<zip_t, decltype(&zip_discard)> zip_;
};
