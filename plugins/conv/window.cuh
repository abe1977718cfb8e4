// A window that slides along one axis of an image.
#pragma once

struct Axis {
  int size, filter, out, stride, pad, dilation;
};
