// The core's C interface, which needs no TensorRT. core.py calls it.
//
// A kernel is for one thread at a time; give each thread a clone. A function that returns text
// returns null when it succeeds, and otherwise an error that lasts until the thread's next call.
// `dims` holds the dims of each input and then of each output, one after another. `addresses` holds
// their device addresses, and then the workspace's.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct trtbuild_kernel trtbuild_kernel;

// Names the library and the format of the descriptions that it reads.
const char* trtbuild_version(void);

const char* trtbuild_create(const void* description, size_t size, trtbuild_kernel** kernel);
const char* trtbuild_clone(const trtbuild_kernel* kernel, trtbuild_kernel** clone);
void trtbuild_destroy(trtbuild_kernel* kernel);

const char* trtbuild_workspace(trtbuild_kernel* kernel, const int64_t* dims, size_t count, int64_t* bytes);

// Loads its code into the current CUDA context. This may allocate and wait.
const char* trtbuild_load(trtbuild_kernel* kernel);

// Puts its work on a stream. This never allocates or waits.
const char* trtbuild_enqueue(trtbuild_kernel* kernel, const int64_t* dims, size_t count, const uint64_t* addresses,
                             void* stream);

// Works out what `trtbuild_enqueue` would do on a GPU such as sm_90, with no driver. Unless `json` is
// null, it then points to the steps, until the thread's next call.
const char* trtbuild_dry_run(trtbuild_kernel* kernel, int architecture, int processors, const int64_t* dims,
                             size_t count, const uint64_t* addresses, const char** json);

#ifdef __cplusplus
}
#endif
