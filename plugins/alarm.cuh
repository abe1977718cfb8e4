// How a kernel reports bad data. See alarms.py.
#pragma once

__device__ int has_printed;

struct Alarm {
  int* word;  // Null in a plan that another program runs. Then the first alarm is printed.

  __device__ void raise() const {
    if (word) *word = 1;
    else if (!atomicExch(&has_printed, 1)) printf("trtbuild: an index is out of range; results are wrong\n");
  }
};
