// The two ways in which the creator reaches TensorRT: by itself on `dlopen`, and through `getCreators`.
#include <mutex>

#include "plugin.h"

namespace trtbuild {
namespace {

// IPluginRegistry, whichever headers this is compiled with. TensorRT 11 dropped four deprecated
// methods from it, and so moved the others; the plugins' own interfaces have not changed.
class Registry {
 public:
  // Returns where `registerCreator` is among the virtual functions, or 0 for an unknown version.
  static int first_slot(int version) { return version / 10000 == 10 ? 12 : is_like_11(version) ? 8 : 0; }

  explicit Registry(const TensorRt& library) : object_(library.registry()), first_(first_slot(library.version())) {}

  bool add(nv::IPluginCreatorInterface& creator) const { return call<bool>(0, &creator, kNamespace); }
  void remove(nv::IPluginCreatorInterface& creator) const { call<bool>(3, &creator); }

  // It goes through `getAllCreators`, since `getCreator` logs an error if there is none.
  bool has_ours() const {
    int32_t count = 0;
    const auto all = call<nv::IPluginCreatorInterface* const*>(1, &count);
    return all && std::any_of(all, all + count, [](nv::IPluginCreatorInterface* creator) {
             const bool is_v3 = !std::strcmp(creator->getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE");
             return is_v3 && !std::strcmp(static_cast<nv::IPluginCreatorV3One*>(creator)->getPluginName(), kName);
           });
  }

 private:
  // TensorRT-RTX counts from 1, and has plugins from 1.7 on.
  static bool is_like_11(int version) { return version / 10000 == 11 || (10700 <= version && version < 20000); }

  template <class Result, class... Arguments>
  Result call(int slot, Arguments... arguments) const {
    using Method = Result (*)(void*, Arguments...);
    return (*static_cast<Method**>(object_))[first_ + slot](object_, arguments...);
  }

  void* object_;
  int first_;
};

class Registration {
 public:
  Registration() noexcept {
    logged([&] {
      for (const TensorRt& library : TensorRt::loaded()) join(library);
      return nullptr;
    });
  }

  ~Registration() { withdraw(); }

  // `loadLibrary` fails for a creator that is registered, as this one is once the library is open.
  void withdraw() noexcept {
    const std::lock_guard<std::mutex> held(lock_);
    for (const Registry& registry : joined_) registry.remove(creator_);
    joined_.clear();
  }

  nv::IPluginCreatorInterface* const* creators() const noexcept { return &listed_; }

 private:
  void join(const TensorRt& library) {
    if (!Registry::first_slot(library.version())) {
      return log(
          fail("the plugins cannot register themselves with version %d of TensorRT; use "
               "IPluginRegistry::loadLibrary, or trtexec's --dynamicPlugins",
               library.version()));
    }
    const Registry registry(library);
    joined_.reserve(joined_.size() + 1);
    // Another copy of this library may be there already, and serves as well.
    if (!registry.has_ours() && registry.add(creator_)) joined_.push_back(registry);
  }

  Creator creator_;
  nv::IPluginCreatorInterface* const listed_ = &creator_;
  std::vector<Registry> joined_;
  std::mutex lock_;
};

Registration& registration() {
  // Made first, a registry is destroyed after the registration when the process ends.
  logged([] {
    for (const TensorRt& library : TensorRt::loaded()) library.registry();
    return nullptr;
  });
  static Registration made;
  return made;
}

__attribute__((constructor)) void on_load() { registration(); }

}  // namespace
}  // namespace trtbuild

// TensorRT requires it. Errors go to its global logger, so the finder is not kept.
extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  trtbuild::Registration& registration = trtbuild::registration();
  registration.withdraw();
  count = 1;
  return registration.creators();
}
