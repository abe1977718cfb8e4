// Any launch description as an IPluginV3.
#pragma once

#include "kernel.h"
#include "tensorrt.h"

namespace trtbuild {

namespace nv = nvinfer1;

constexpr char kName[] = "TrtbuildNative", kVersion[] = "1", kNamespace[] = "trtbuild", kField[] = "description";

inline nv::DataType data_type(std::string_view name) {
  using Type = nv::DataType;
  static constexpr std::pair<std::string_view, Type> known[] = {
      {"float32", Type::kFLOAT}, {"float16", Type::kHALF}, {"bfloat16", Type::kBF16},
      {"int64", Type::kINT64},   {"int32", Type::kINT32},  {"int8", Type::kINT8},
      {"uint8", Type::kUINT8},   {"bool", Type::kBOOL},    {"float8_e4m3fn", Type::kFP8}};
  for (const auto& [own, type] : known) {
    if (own == name) return type;
  }
  throw std::runtime_error(fail("TensorRT has no type %s", name.data()));
}

class Plugin final : public nv::IPluginV3,
                     public nv::IPluginV3OneCore,
                     public nv::IPluginV3OneBuild,
                     public nv::IPluginV3OneRuntime {
 public:
  explicit Plugin(const Kernel& kernel)
      : kernel_(kernel),
        node_(kernel_.description()),
        dims_(node_.dim_count),
        addresses_(node_.tensors.size() + 1),
        field_(kField, node_.bytes.data(), nv::PluginFieldType::kCHAR, static_cast<int32_t>(node_.bytes.size())) {
    for (const Tensor& tensor : node_.tensors) types_.push_back(data_type(tensor.dtype));
    fields_.nbFields = 1, fields_.fields = &field_;
  }

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    if (type == nv::PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == nv::PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  Plugin* clone() noexcept override {
    Plugin* made = nullptr;
    logged([&] { return made = new Plugin(kernel_), nullptr; });
    return made;
  }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const char* getMetadataString() noexcept override { return node_.name.data(); }
  int32_t getNbOutputs() const noexcept override { return static_cast<int32_t>(node_.outputs.size()); }
  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_; }

  int32_t getOutputDataTypes(nv::DataType* outputs, int32_t output_count, const nv::DataType* inputs,
                             int32_t input_count) const noexcept override {
    return logged([&]() -> Error {
      if (!has_counts(input_count, output_count)) return mismatch("number of tensors");
      if (!std::equal(inputs, inputs + input_count, types_.begin())) return mismatch("type of input");
      std::copy_n(types_.begin() + input_count, output_count, outputs);
      return nullptr;
    });
  }

  bool supportsFormatCombination(int32_t position, const nv::DynamicPluginTensorDesc* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override {
    if (!has_counts(input_count, output_count) || static_cast<size_t>(position) >= types_.size()) return false;
    return tensors[position].desc.format == nv::TensorFormat::kLINEAR &&
           tensors[position].desc.type == types_[position];
  }

  int32_t getOutputShapes(const nv::DimsExprs* inputs, int32_t input_count, const nv::DimsExprs* shape_inputs,
                          int32_t shape_input_count, nv::DimsExprs* outputs, int32_t output_count,
                          nv::IExprBuilder& builder) noexcept override {
    return logged([&]() -> Error {
      if (!has_counts(input_count, output_count) ||
          static_cast<size_t>(shape_input_count) != node_.shape_inputs.size()) {
        return mismatch("number of tensors");
      }
      std::vector<const nv::IDimensionExpr*> made;
      for (const auto& [op, a, b] : node_.shapes) {
        const nv::DimsExprs* source = op == Op::kDim ? inputs + a : op == Op::kValue ? shape_inputs + a : nullptr;
        if (source && b >= source->nbDims) return mismatch("rank");
        if (source) made.push_back(source->d[b]);
        else if (op == Op::kConstant) made.push_back(builder.constant(a));
        else made.push_back(builder.operation(operation(op), *made[a], *made[b]));
        if (!made.back()) return fail("TensorRT cannot work out the shapes of %s", node_.name.data());
      }
      for (const auto& [shape, count] : node_.outputs) {
        outputs->nbDims = static_cast<int32_t>(shape.size());
        for (size_t axis = 0; axis < shape.size(); ++axis) outputs->d[axis] = made[shape[axis]];
        if (count >= 0) {
          outputs->d[0] = builder.declareSizeTensor(static_cast<int32_t>(count), *outputs->d[0], *outputs->d[0]);
        }
        ++outputs;
      }
      return nullptr;
    });
  }

  // `getWorkspaceSize` cannot fail, so this does for it.
  int32_t configurePlugin(const nv::DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const nv::DynamicPluginTensorDesc* outputs, int32_t output_count) noexcept override {
    int64_t bytes;
    return logged([&] { return workspace(inputs, input_count, outputs, output_count, bytes); });
  }

  size_t getWorkspaceSize(const nv::DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const nv::DynamicPluginTensorDesc* outputs, int32_t output_count) const noexcept override {
    int64_t bytes = 0;
    logged([&] { return workspace(inputs, input_count, outputs, output_count, bytes); });
    return bytes;
  }

  // Loading here keeps it out of the first call. If it fails, `onShapeChange` tries again and says why.
  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override {
    Plugin* made = clone();
    if (made) guarded([&] { return made->kernel_.load(), nullptr; });
    return made;
  }

  int32_t onShapeChange(const nv::PluginTensorDesc*, int32_t input_count, const nv::PluginTensorDesc*,
                        int32_t output_count) noexcept override {
    return logged([&]() -> Error {
      if (!has_counts(input_count, output_count)) return mismatch("number of tensors");
      return kernel_.load(), nullptr;
    });
  }

  int32_t enqueue(const nv::PluginTensorDesc* input_descs, const nv::PluginTensorDesc* output_descs,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return logged([&]() -> Error {
      for (size_t n = 0, split = node_.input_count; n < node_.tensors.size(); ++n) {
        if (!copy_dims((n < split ? input_descs[n] : output_descs[n - split]).dims, n, dims_)) return mismatch("rank");
        addresses_[n] = reinterpret_cast<uintptr_t>(n < split ? inputs[n] : outputs[n - split]);
      }
      addresses_.back() = reinterpret_cast<uintptr_t>(workspace);
      return kernel_.enqueue(dims_.data(), addresses_.data(), stream);
    });
  }

 private:
  static nv::DimensionOperation operation(Op op) {
    using To = nv::DimensionOperation;
    constexpr To in_order[] = {To::kSUM, To::kPROD, To::kFLOOR_DIV, To::kMIN, To::kMAX, To::kLESS, To::kEQUAL};
    return in_order[static_cast<int>(op) - static_cast<int>(Op::kAdd)];
  }

  bool has_counts(int32_t inputs, int32_t outputs) const noexcept {
    return static_cast<size_t>(inputs) == node_.input_count && static_cast<size_t>(outputs) == node_.outputs.size();
  }

  Error mismatch(const char* what) const noexcept {
    return fail("TensorRT gives %s another %s than it was described for", node_.name.data(), what);
  }

  bool copy_dims(const nv::Dims& given, size_t index, std::vector<int64_t>& dims) const noexcept {
    const Tensor& tensor = node_.tensors[index];
    if (!tensor.rank) return true;
    if (static_cast<size_t>(given.nbDims) != tensor.rank) return false;
    std::copy_n(given.d, tensor.rank, dims.begin() + tensor.first_dim);
    return true;
  }

  Error workspace(const nv::DynamicPluginTensorDesc* inputs, int32_t input_count,
                  const nv::DynamicPluginTensorDesc* outputs, int32_t output_count, int64_t& bytes) const {
    if (!has_counts(input_count, output_count)) return mismatch("number of tensors");
    std::vector<int64_t> dims(node_.dim_count);
    for (size_t n = 0, split = node_.input_count; n < node_.tensors.size(); ++n) {
      if (!copy_dims((n < split ? inputs[n] : outputs[n - split]).max, n, dims)) return mismatch("rank");
    }
    return Evaluator(node_).workspace(dims.data(), bytes);
  }

  Kernel kernel_;
  const Description& node_;
  std::vector<nv::DataType> types_;
  std::vector<int64_t> dims_;
  std::vector<uint64_t> addresses_;
  nv::PluginField field_;
  nv::PluginFieldCollection fields_;
};

class Creator final : public nv::IPluginCreatorV3One {
 public:
  Creator() { fields_.nbFields = 1, fields_.fields = &field_; }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

  nv::IPluginV3* createPlugin(const char*, const nv::PluginFieldCollection* given,
                              nv::TensorRTPhase) noexcept override {
    Plugin* made = nullptr;
    logged([&]() -> Error {
      for (int32_t n = 0; given && n < given->nbFields; ++n) {
        const nv::PluginField& field = given->fields[n];
        if (!field.name || std::strcmp(field.name, kField) || field.type != field_.type || field.length < 0) continue;
        return made = new Plugin(Kernel(field.data, field.length)), nullptr;
      }
      return "a node has no launch description; build the engine with `trtbuild build --plugin-library`";
    });
    return made;
  }

 private:
  nv::PluginField field_{kField, nullptr, nv::PluginFieldType::kCHAR, 0};
  nv::PluginFieldCollection fields_;
};

}  // namespace trtbuild
