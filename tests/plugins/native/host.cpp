// host TENSORRT LIBRARY dlopen|getCreators FILE...: uses the plugin as a server would, with no Python.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

using namespace nvinfer1;

#define CHECK(x) ((x) ? 0 : (std::fprintf(stderr, "not so: %s\n", #x), std::exit(1), 0))

// IPluginRegistry as TensorRT 10 and 11 declare it, since there are the headers of only one.
struct Start10 {
  virtual void a(), b(), c(), d(), e(), f(), g(), h(), i(), j();
};
struct Start11 {
  virtual void a(), b(), c(), d(), e(), f();
};
template <class Start>
struct Registry : Start {
  virtual void* loadLibrary(const char*) = 0;
  virtual void deregisterLibrary(void*) = 0;
  virtual void registerCreator() = 0;
  virtual void getAllCreators() = 0;
  virtual IPluginCreatorV3One* getCreator(const char*, const char*, const char*) = 0;
};

static IPluginV3* create(IPluginCreatorV3One& creator, const char* data, size_t size) {
  const PluginField field("description", data, PluginFieldType::kCHAR, static_cast<int32_t>(size));
  const PluginFieldCollection fields{1, &field};
  return creator.createPlugin("node", &fields, TensorRTPhase::kBUILD);
}

static IPluginV3OneRuntime& runtime(IPluginV3* plugin) {
  CHECK(plugin);
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

template <class Start>
void use(Registry<Start>& registry, char** arguments) {
  const auto find = [&] { return registry.getCreator("TrtbuildNative", "1", "trtbuild"); };
  const bool is_opened = !std::strcmp(arguments[3], "dlopen");
  CHECK(!find());
  void* library = is_opened ? dlopen(arguments[2], RTLD_NOW | RTLD_LOCAL) : registry.loadLibrary(arguments[2]);
  CHECK(library && find());
  static char data[1 << 22];
  size_t size = 0;
  for (char** path = arguments + 4; *path; ++path) {
    FILE* file = std::fopen(*path, "rb");
    size = std::fread(data, 1, sizeof data, file);
    std::fclose(file);
    IPluginV3 *built = create(*find(), data, size), *clone = built ? built->clone() : nullptr;
    delete built;
    IPluginV3* loaded = find()->createPlugin("node", runtime(clone).getFieldsToSerialize(), TensorRTPhase::kRUNTIME);
    delete clone;
    IPluginV3* attached = runtime(loaded).attachToContext(nullptr);
    delete loaded;
    const PluginField& field = runtime(attached).getFieldsToSerialize()->fields[0];
    CHECK(static_cast<size_t>(field.length) == size && !std::memcmp(field.data, data, size));
    std::puts(static_cast<IPluginV3OneBuild*>(attached->getCapabilityInterface(PluginCapabilityType::kBUILD))
                  ->getMetadataString());
    delete attached;
  }
  CHECK(!create(*find(), data, size - 9));
  data[8] = 9;
  CHECK(!create(*find(), data, size));
  // Nothing may be left behind that points into the library.
  if (is_opened) dlclose(library);
  else registry.deregisterLibrary(library);
  CHECK(!find());
}

int main(int, char** arguments) {
  void* tensorrt = dlopen(arguments[1], RTLD_LAZY | RTLD_LOCAL);
  CHECK(tensorrt);
  void* registry = reinterpret_cast<void* (*)()>(dlsym(tensorrt, "getPluginRegistry"))();
  if (reinterpret_cast<int (*)()>(dlsym(tensorrt, "getInferLibMajorVersion"))() == 10) {
    use(*static_cast<Registry<Start10>*>(registry), arguments);
  } else {
    use(*static_cast<Registry<Start11>*>(registry), arguments);
  }
}
