// fuzz ROUNDS SEED FILE...: damages descriptions, reads them, and works out the launches of those that pass.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "description.cpp"
#include "core.cpp"

extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));

static size_t allocations = 0;

static std::string read_file(const char* path) {
  std::string bytes(1 << 22, 0);
  FILE* file = std::fopen(path, "rb");
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
  std::fclose(file);
  return bytes;
}

static int64_t odd_number(std::mt19937_64& random) {
  const int64_t edges[] = {-1, INT64_MIN, INT64_MAX, INT32_MAX, int64_t{1} << 32, INT64_MIN + 1, 65536};
  return random() % 4 ? static_cast<int64_t>(random() % (random() % 2 ? 14 : 300)) : edges[random() % 7];
}

static void damage(std::string& bytes, std::mt19937_64& random) {
  const size_t words = bytes.size() / 8, at = random() % words * 8;
  int64_t word = odd_number(random);
  switch (random() % 12) {
    case 0:
      return bytes.resize(std::max<size_t>(random() % bytes.size(), 40));
    case 1:
      bytes[random() % bytes.size()] ^= static_cast<char>(1 << random() % 8);
      return;
    case 2:
      bytes.insert(at, bytes.substr(random() % words * 8, random() % 9 * 8));
      return;
    case 3:
      if (words > 16) bytes.erase(at, random() % 4 * 8);
      return;
    case 4:
    case 5:
    case 6:
      std::memcpy(&word, &bytes[at], 8);
      word = static_cast<int64_t>(static_cast<uint64_t>(word) + random() % 5 - 2);
  }
  std::memcpy(&bytes[at], &word, 8);
}

// Mends the size and the checksum, or nothing would reach the parser.
static void seal(std::string& bytes) {
  if (bytes.size() < 32) return;
  const int64_t header[] = {static_cast<int64_t>(bytes.size() - 32),
                            trtbuild::crc32(std::string_view(bytes).substr(32))};
  std::memcpy(&bytes[16], header, sizeof header);
}

static bool run(trtbuild_kernel* kernel, std::mt19937_64& random) {
  const trtbuild::Description& node = kernel->description();
  std::vector<int64_t> dims(node.dim_count, random() % 9);
  // Dims that the node fixes, so that more calls get past its checks.
  for (const auto& [op, a, b] : node.sizes) {
    if (op != trtbuild::Op::kEqual) continue;
    const auto &dim = node.sizes[a], &constant = node.sizes[b];
    if (dim.op == trtbuild::Op::kDim && constant.op == trtbuild::Op::kConstant) {
      dims[node.tensors[dim.a].first_dim + dim.b] = constant.a;
    }
  }
  if (!dims.empty() && random() % 2) dims[random() % dims.size()] = odd_number(random);
  const std::vector<uint64_t> addresses(node.tensors.size() + 1, random() % 2 ? 4096 : ~uint64_t{15} / 2 - 8);
  const int architecture = random() % 2 ? 90 : 120;
  const size_t before = allocations;
  int64_t bytes;
  trtbuild_workspace(kernel, dims.data(), dims.size(), &bytes);
  const bool ran = !trtbuild_dry_run(kernel, architecture, 132, dims.data(), dims.size(), addresses.data(), nullptr);
  if (allocations != before) std::puts("working out a launch allocated"), std::abort();
  const char* json;
  if (ran) trtbuild_dry_run(kernel, architecture, 132, dims.data(), dims.size(), addresses.data(), &json);
  return ran;
}

int main(int count, char** arguments) {
  __sanitizer_install_malloc_and_free_hooks([](const volatile void*, size_t) { ++allocations; },
                                            [](const volatile void*) {});
  std::vector<std::string> seeds;
  for (int n = 3; n < count; ++n) seeds.push_back(read_file(arguments[n]));
  std::mt19937_64 random(std::atoi(arguments[2]));
  long refused = 0, read = 0, ran = 0;
  for (long round = std::atol(arguments[1]); round--;) {
    std::string bytes = seeds[random() % seeds.size()];
    for (int n = random() % 3; n >= 0; --n) damage(bytes, random);
    if (random() % 16) seal(bytes);
    const std::vector<char> exact(bytes.begin(), bytes.end());  // With no spare byte after it.
    trtbuild_kernel *kernel, *clone;
    if (trtbuild_create(exact.data(), exact.size(), &kernel)) {
      ++refused;
      continue;
    }
    ++read;
    trtbuild_clone(kernel, &clone);
    trtbuild_destroy(kernel);
    for (int n = 0; n < 3; ++n) ran += run(clone, random);
    trtbuild_destroy(clone);
  }
  std::printf("%ld %ld %ld\n", refused, read, ran);
}
