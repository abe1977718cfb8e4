// One node's launch description, as encoding.py writes it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#define TRTBUILD_FORMAT 1

namespace trtbuild {

constexpr size_t kMaxRank = 8, kMaxMapRank = 5, kMapBytes = 128, kMaxParameterBytes = 32764;

enum class Op {
  kConstant,
  kDim,      // Axis b of tensor a. Inputs come first, and then outputs.
  kAddress,  // Of tensor a, or of the workspace, which comes after them.
  kValue,    // Element b of shape input a.
  kProcessors,
  kAdd,
  kMultiply,
  kFloorDivide,
  kMin,
  kMax,
  kLess,
  kEqual,
  kSquareRoot,
};

// The operands of arithmetic are earlier expressions in the same table.
struct Expression {
  Op op;
  int64_t a, b;
};

// An index into a table of expressions.
using Size = size_t;

struct Tensor {
  std::string_view dtype;
  size_t rank, first_dim;
};

struct Output {
  std::vector<Size> shape;
  int64_t count;  // The output that holds its first dim, if the data decides that; or else -1.
};

// An int32 or a pointer to be written into an argument.
struct Field {
  size_t offset, width;
  Size value;
};

struct TensorMap {
  Size address;
  std::vector<Size> sizes, strides, tile, steps, lower, upper;  // Only an im2col map has the corners.
};

// Bytes with fields, or else a tensor map.
struct Argument {
  bool is_map;
  std::string_view bytes;
  std::vector<Field> fields;
  TensorMap map;
};

struct Step {
  bool is_memset;
  Size address, size;
  size_t function;
  Size grid[3], threads, shared, cluster;
  enum Start { kPlain, kPdl, kCooperative, kStarts } start;
  std::vector<Argument> arguments;
};

struct Guard {
  Size value;
  int64_t expected;
};

// What holds for the shapes that pass all its guards.
struct Case {
  std::vector<Guard> guards;
  std::string_view refusal;  // Why they cannot run, if they cannot.
  Size workspace;
  std::vector<Step> steps;
};

struct Function {
  size_t code;
  std::string_view name;
};

// The code and the launches for one GPU architecture. PTX serves all later ones too.
struct Target {
  int architecture;
  bool is_ptx;
  std::vector<std::string_view> codes;
  std::vector<Function> functions;
  std::vector<Case> cases;
};

// It never changes once read, so threads share it. Its strings lie in `bytes`, and each ends in a NUL.
struct Description {
  // Throws std::runtime_error for one that is damaged or too new.
  Description(const void* data, size_t size);
  Description(const Description&) = delete;

  std::string bytes;
  std::string_view name;
  size_t input_count, dim_count = 0;
  std::vector<Tensor> tensors;
  std::vector<size_t> shape_inputs;  // The length of each.
  std::vector<Expression> shapes;    // For `outputs`, which TensorRT works out.
  std::vector<Output> outputs;
  std::vector<Expression> sizes;  // For all that follows.
  std::vector<Case> checks, workspaces;
  std::vector<Target> targets;
};

}  // namespace trtbuild
