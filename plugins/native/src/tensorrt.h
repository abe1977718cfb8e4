// The TensorRT libraries that this process has already loaded. None is linked against, or opened anew.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "error.h"

namespace trtbuild {

struct TensorRt {
  decltype(&::getPluginRegistry) registry;
  decltype(&::getLogger) logger;
  decltype(&::getInferLibVersion) version;

  // Python and Triton load TensorRT with RTLD_LOCAL, so each library must be asked by name.
  static std::vector<TensorRt> loaded() {
    std::vector<std::string> names{""};  // The program, which may hold a static one.
    const auto note = [](dl_phdr_info* info, size_t, void* data) {
      const char *path = info->dlpi_name, *slash = std::strrchr(path, '/'), *name = slash ? slash + 1 : path;
      if (!std::strstr(name, "libnvinfer") && !std::strstr(name, "libtensorrt_rtx")) return 0;
      return guarded([&] { return static_cast<decltype(names)*>(data)->emplace_back(path), nullptr; }) ? 1 : 0;
    };
    dl_iterate_phdr(note, &names);
    std::vector<TensorRt> all;
    for (const std::string& name : names) {
      // It is never closed, so that a registry outlasts our creator.
      void* library = dlopen(name.empty() ? nullptr : name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (!library) continue;
      const TensorRt found{reinterpret_cast<decltype(registry)>(dlsym(library, "getPluginRegistry")),
                           reinterpret_cast<decltype(logger)>(dlsym(library, "getLogger")),
                           reinterpret_cast<decltype(version)>(dlsym(library, "getInferLibVersion"))};
      const auto is_same = [&](const TensorRt& other) { return other.registry == found.registry; };
      if (found.registry && found.version && std::none_of(all.begin(), all.end(), is_same)) all.push_back(found);
    }
    return all;
  }
};

// Gives an error to TensorRT's logger, or where there is none, to stderr.
inline void log(Error error) noexcept {
  char line[1100];
  std::snprintf(line, sizeof line, "trtbuild: %s", error);
  const Error unlogged = guarded([&]() -> Error {
    for (const TensorRt& each : TensorRt::loaded()) {
      if (nvinfer1::ILogger* logger = each.logger ? each.logger() : nullptr) {
        logger->log(nvinfer1::ILogger::Severity::kERROR, line);
        return nullptr;
      }
    }
    return "there is no logger";
  });
  if (unlogged) std::fprintf(stderr, "%s\n", line);
}

// Does some work for TensorRT, and returns its status.
template <class Work>
int32_t logged(Work work) noexcept {
  const Error error = guarded(work);
  if (error) log(error);
  return error ? -1 : 0;
}

}  // namespace trtbuild
