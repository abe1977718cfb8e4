// detect PLAN PICTURE.ppm [LIBRARY]: runs a detector with no Python, and prints its first detections.
//
// The plan takes one FP32 picture, [3,H,W] or [1,3,H,W], from 0 to 1. Without LIBRARY it must be a
// stock plan, or be built with --embed-plugins.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace nv = nvinfer1;

void require(bool holds, const std::string& fault) {
  if (!holds) throw std::runtime_error(fault);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

struct Logger : nv::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << "TensorRT: " << message << '\n';
  }
};

// Device memory for a tensor. The data decides how many detections there are, so TensorRT asks for
// an output's memory, and tells its shape, as it runs.
struct Tensor : nv::IOutputAllocator {
  void* data = nullptr;
  nv::Dims shape{};

  Tensor() = default;
  Tensor(const Tensor&) = delete;
  ~Tensor() override { cudaFree(data); }

  void* reserve(size_t bytes) noexcept {
    cudaFree(data);
    if (cudaMalloc(&data, std::max<size_t>(bytes, 1)) != cudaSuccess) data = nullptr;  // Even if empty.
    return data;
  }

  void* reallocateOutputAsync(const char*, void*, uint64_t bytes, uint64_t, cudaStream_t) noexcept override {
    return reserve(bytes);
  }

  void notifyShape(const char*, const nv::Dims& dims) noexcept override { shape = dims; }
};

struct Picture {
  int64_t height = 0, width = 0;
  std::vector<float> planes;
};

Picture read_picture(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  Picture picture;
  std::string magic;
  int most = 0;
  file >> magic >> picture.width >> picture.height >> most;
  const bool is_sized =
      std::min(picture.width, picture.height) > 0 && std::max(picture.width, picture.height) < 1 << 14;
  require(file && magic == "P6" && most == 255 && is_sized, path + " is not an 8-bit binary PPM with no comments");
  const size_t pixels = picture.height * picture.width;
  std::vector<char> bytes(3 * pixels);
  require(!!file.ignore().read(bytes.data(), bytes.size()), path + " is cut short");
  picture.planes.resize(bytes.size());
  for (size_t n = 0; n < bytes.size(); ++n) {
    picture.planes[n % 3 * pixels + n / 3] = static_cast<unsigned char>(bytes[n]) / 255.0f;
  }
  return picture;
}

int64_t volume(const nv::Dims& dims) {
  int64_t elements = 1;
  for (int axis = 0; axis < dims.nbDims; ++axis) elements *= dims.d[axis];
  return elements;
}

// Returns the profile with the smallest max that holds the shape.
int choose_profile(const nv::ICudaEngine& engine, const char* input, const nv::Dims& shape) {
  int best = -1;
  int64_t smallest = 0;
  for (int profile = 0; profile < engine.getNbOptimizationProfiles(); ++profile) {
    const nv::Dims low = engine.getProfileShape(input, profile, nv::OptProfileSelector::kMIN);
    const nv::Dims high = engine.getProfileShape(input, profile, nv::OptProfileSelector::kMAX);
    bool holds = low.nbDims == shape.nbDims;
    for (int axis = 0; holds && axis < shape.nbDims; ++axis) {
      holds = low.d[axis] <= shape.d[axis] && shape.d[axis] <= high.d[axis];
    }
    if (holds && (best < 0 || volume(high) < smallest)) best = profile, smallest = volume(high);
  }
  require(best >= 0, "no profile holds this picture; `trtbuild inspect` lists them");
  return best;
}

// Prints the first few rows, unless they are as large as masks.
template <class T>
void print_rows(const Tensor& tensor) {
  const nv::Dims& dims = tensor.shape;
  const int64_t size = volume(dims), row = dims.nbDims > 1 ? dims.d[dims.nbDims - 1] : size;
  if (dims.nbDims > 3) return;
  std::vector<T> values(std::min(size, dims.nbDims > 1 && row <= 8 ? 5 * row : 5));
  check(cudaMemcpy(values.data(), tensor.data, values.size() * sizeof(T), cudaMemcpyDeviceToHost));
  for (size_t n = 0; n < values.size(); ++n) std::cout << (n % row ? " " : "\n  ") << values[n];
}

void print(const std::string& name, nv::DataType type, const Tensor& tensor) {
  std::cout << name << " [";
  for (int axis = 0; axis < tensor.shape.nbDims; ++axis) std::cout << (axis ? "," : "") << tensor.shape.d[axis];
  std::cout << ']';
  if (type == nv::DataType::kFLOAT) print_rows<float>(tensor);
  if (type == nv::DataType::kINT32) print_rows<int32_t>(tensor);
  if (type == nv::DataType::kINT64) print_rows<int64_t>(tensor);
  std::cout << '\n';
}

void detect(const std::string& plan_path, const Picture& picture, const char* library) {
  std::ifstream file(plan_path, std::ios::binary);
  require(!!file, "cannot read " + plan_path);
  const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  static Logger logger;
  const std::unique_ptr<nv::IRuntime> runtime{nv::createInferRuntime(logger)};
  require(!!runtime, "TensorRT does not start");
  if (library) require(runtime->getPluginRegistry().loadLibrary(library), std::string("cannot load ") + library);
  else runtime->setEngineHostCodeAllowed(true);  // Only for a plan that you trust.
  const std::unique_ptr<nv::ICudaEngine> engine{runtime->deserializeCudaEngine(plan.data(), plan.size())};
  require(!!engine, "cannot load " + plan_path);

  std::map<std::string, Tensor> outputs;
  std::vector<const char*> inputs;
  const std::unique_ptr<nv::IExecutionContext> context{engine->createExecutionContext()};
  require(!!context, "cannot make an execution context");
  for (int n = 0; n < engine->getNbIOTensors(); ++n) {
    const char* name = engine->getIOTensorName(n);
    if (engine->getTensorIOMode(name) == nv::TensorIOMode::kINPUT) inputs.push_back(name);
    else outputs.try_emplace(name);
  }
  require(inputs.size() == 1 && engine->getTensorDataType(inputs[0]) == nv::DataType::kFLOAT,
          "the plan does not take one FP32 picture");

  Tensor input;
  input.shape = engine->getTensorShape(inputs[0]).nbDims == 3 ? nv::Dims{3, {3, picture.height, picture.width}}
                                                              : nv::Dims{4, {1, 3, picture.height, picture.width}};
  const int profile = choose_profile(*engine, inputs[0], input.shape);
  const size_t bytes = picture.planes.size() * sizeof(float);
  require(input.reserve(bytes), "the GPU is out of memory");
  check(cudaMemcpyAsync(input.data, picture.planes.data(), bytes, cudaMemcpyHostToDevice, stream));
  bool is_set = context->setOptimizationProfileAsync(profile, stream) &&
                context->setInputShape(inputs[0], input.shape) && context->setTensorAddress(inputs[0], input.data);
  for (auto& [name, tensor] : outputs) {
    tensor.shape = context->getTensorShape(name.c_str());
    is_set = is_set && context->setOutputAllocator(name.c_str(), &tensor);
  }
  require(is_set && context->enqueueV3(stream), "the plan does not run");
  check(cudaStreamSynchronize(stream));

  std::cout << "profile " << profile << '\n';
  for (const auto& [name, tensor] : outputs) print(name, engine->getTensorDataType(name.c_str()), tensor);
  check(cudaStreamDestroy(stream));
}

int main(int count, char** arguments) {
  if (count < 3 || count > 4) {
    std::cerr << "usage: detect PLAN PICTURE.ppm [LIBRARY]\n";
    return 2;
  }
  try {
    detect(arguments[1], read_picture(arguments[2]), arguments[3]);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
