# cmake -S . -B build -DTensorRT_ROOT=/path/to/TensorRT && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(detect LANGUAGES CXX)

find_package(CUDAToolkit REQUIRED)
find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TensorRT_ROOT} PATH_SUFFIXES include REQUIRED)
# It must be the TensorRT that built the plan. For TensorRT-RTX's, give its folder as TensorRT_ROOT.
find_library(TensorRT_LIBRARY NAMES nvinfer tensorrt_rtx NAMES_PER_DIR HINTS ${TensorRT_ROOT} PATH_SUFFIXES lib REQUIRED)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_compile_options(detect PRIVATE -Wall -Wextra)
target_include_directories(detect SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR})
target_link_libraries(detect PRIVATE ${TensorRT_LIBRARY} CUDA::cudart)
