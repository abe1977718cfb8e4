// The two handles that TensorRT's headers take from CUDA's, so that compiling needs no CUDA toolkit.
#pragma once

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
