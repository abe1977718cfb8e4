// The parser. It trusts nothing: every count, index and offset is checked here, and nowhere later.
#include "description.h"

#include <array>
#include <cstring>
#include <stdexcept>

#include "error.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "descriptions are little-endian");

namespace trtbuild {

constexpr char kMagic[] = "trtbuild";
constexpr size_t kWord = 8, kHeaderBytes = 4 * kWord;  // The magic, the format, and the body's size and CRC-32.

inline uint32_t crc32(std::string_view bytes) {
  static const auto table = [] {
    std::array<uint32_t, 256> made{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      made[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) made[byte] = made[byte] >> 1 ^ (made[byte] & 1 ? 0xedb88320u : 0);
    }
    return made;
  }();
  uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) crc = table[(crc ^ byte) & 0xff] ^ crc >> 8;
  return ~crc;
}

namespace {

void expect(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fail("the launch description is damaged (%s); build the engine again", fault));
}

class Parser {
 public:
  Parser(std::string_view bytes, Description& made) : rest_(bytes), made_(made) {}

  // Returns the size of the whole. TensorRT's ONNX parser may have put a NUL after it.
  size_t header() {
    expect(rest_.size() >= kHeaderBytes && rest_.substr(0, kWord) == kMagic, "it has no header");
    rest_.remove_prefix(kWord);
    const int64_t format = word();
    if (format > TRTBUILD_FORMAT) {
      throw std::runtime_error(
          fail("the launch description has format %lld, and this library reads format %d; run `trtbuild plugins "
               "compile` with the trtbuild that built the engine",
               static_cast<long long>(format), TRTBUILD_FORMAT));
    }
    expect(format == TRTBUILD_FORMAT, "its format is unknown");
    const int64_t size = word(), crc = word();
    expect(static_cast<uint64_t>(size) <= rest_.size(), "it is cut short");
    rest_ = rest_.substr(0, size);
    expect(crc32(rest_) == crc, "its checksum differs");
    return kHeaderBytes + size;
  }

  void body() {
    made_.name = text();
    list(made_.tensors, [&](Tensor& tensor) {
      tensor = {text(), below(kMaxRank + 1), made_.dim_count};
      made_.dim_count += tensor.rank;
    });
    made_.input_count = below(made_.tensors.size());
    list(made_.shape_inputs, [&](size_t& length) { length = below(kMaxRank + 1); });
    expressions(made_.shapes, true);
    made_.outputs.resize(made_.tensors.size() - made_.input_count);
    for (size_t n = 0; n < made_.outputs.size(); ++n) output(made_.outputs[n], made_.tensors[made_.input_count + n]);
    expressions(made_.sizes, false);
    cases(made_.checks, 0);
    cases(made_.workspaces, 0);
    list(made_.targets, [&](Target& each) { target(each); });
    expect(rest_.empty(), "it has bytes left over");
  }

 private:
  int64_t word() {
    int64_t value;
    expect(rest_.size() >= kWord, "it is cut short");
    std::memcpy(&value, rest_.data(), kWord);
    rest_.remove_prefix(kWord);
    return value;
  }

  size_t below(size_t limit) {
    const uint64_t value = word();
    expect(value < limit, "a number is out of range");
    return value;
  }

  bool flag() { return below(2); }
  Size size() { return below(made_.sizes.size()); }

  std::string_view text() {
    const size_t length = below(rest_.size()), padded = length / kWord * kWord + kWord;
    expect(padded <= rest_.size() && !rest_[length], "a string does not end");
    const std::string_view found = rest_.substr(0, length);
    rest_.remove_prefix(padded);
    return found;
  }

  // It grows item by item, so a false count takes no more memory than the bytes that follow it.
  template <class Item, class Read>
  void list(std::vector<Item>& items, Read read) {
    for (size_t count = below(rest_.size() / kWord); count; --count) read(items.emplace_back());
  }

  void expressions(std::vector<Expression>& table, bool is_shape) {
    list(table, [&](Expression& made) {
      made.op = static_cast<Op>(below(static_cast<size_t>(Op::kSquareRoot) + 1));
      const bool is_for_launch = made.op == Op::kAddress || made.op == Op::kProcessors || made.op == Op::kSquareRoot;
      expect(is_shape ? !is_for_launch : made.op != Op::kValue, "an expression is out of place");
      switch (made.op) {
        case Op::kConstant:
          made.a = word();
          break;
        case Op::kDim:
          made.a = below(is_shape ? made_.input_count : made_.tensors.size());
          made.b = below(made_.tensors[made.a].rank);
          break;
        case Op::kAddress:
          made.a = below(made_.tensors.size() + 1);
          break;
        case Op::kValue:
          made.a = below(made_.shape_inputs.size());
          made.b = below(made_.shape_inputs[made.a]);
          break;
        case Op::kProcessors:
          break;
        case Op::kSquareRoot:
          made.a = made.b = below(table.size() - 1);
          break;
        default:
          made.a = below(table.size() - 1);
          made.b = below(table.size() - 1);
      }
    });
  }

  void output(Output& made, const Tensor& tensor) {
    made.shape.resize(tensor.rank);
    for (Size& dim : made.shape) dim = below(made_.shapes.size());
    made.count = flag() ? static_cast<int64_t>(below(made_.outputs.size())) : -1;
    expect(made.count < 0 || tensor.rank, "a scalar has a count");
  }

  void target(Target& made) {
    made.architecture = static_cast<int>(below(10000));
    made.is_ptx = flag();
    list(made.codes, [&](std::string_view& code) { code = text(); });
    list(made.functions, [&](Function& function) { function = {below(made.codes.size()), text()}; });
    cases(made.cases, made.functions.size());
  }

  void cases(std::vector<Case>& all, size_t functions) {
    list(all, [&](Case& made) {
      list(made.guards, [&](Guard& guard) { guard = {size(), word()}; });
      made.refusal = text();
      made.workspace = size();
      list(made.steps, [&](Step& each) { step(each, functions); });
    });
  }

  void step(Step& made, size_t functions) {
    if ((made.is_memset = flag())) {
      made.address = size();
      made.size = size();
      return;
    }
    made.function = below(functions);
    for (Size* each : {made.grid, made.grid + 1, made.grid + 2, &made.threads, &made.shared, &made.cluster}) {
      *each = size();
    }
    made.start = static_cast<Step::Start>(below(Step::kStarts));
    list(made.arguments, [&](Argument& each) { argument(each); });
  }

  void argument(Argument& made) {
    if ((made.is_map = flag())) return tensor_map(made.map);
    made.bytes = text();
    expect(made.bytes.size() <= kMaxParameterBytes, "an argument is too large");
    list(made.fields, [&](Field& field) {
      field = {below(made.bytes.size()), below(9), size()};
      const bool fits = field.offset + field.width <= made.bytes.size();
      expect(fits && (field.width == 4 || field.width == 8), "a field is outside its argument");
    });
  }

  void tensor_map(TensorMap& made) {
    made.address = size();
    for (auto* part : {&made.sizes, &made.strides, &made.tile, &made.steps, &made.lower, &made.upper}) {
      list(*part, [&](Size& each) { each = size(); });
    }
    const size_t rank = made.sizes.size(), corners = made.lower.size();
    expect(rank <= kMaxMapRank && made.strides.size() + 1 == rank && made.steps.size() == rank &&
               made.tile.size() == (corners ? 2 : rank) && made.upper.size() == corners &&
               (!corners || corners + 2 == rank),
           "a tensor map's ranks differ");
  }

  std::string_view rest_;
  Description& made_;
};

}  // namespace

Description::Description(const void* data, size_t size) {
  expect(data, "it is missing");
  bytes.assign(static_cast<const char*>(data), size);
  Parser parser(bytes, *this);
  bytes.resize(parser.header());  // Shrinking moves nothing.
  parser.body();
}

}  // namespace trtbuild
