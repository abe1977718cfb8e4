// A window that slides along one axis.
#pragma once

struct Axis {
  int size, stride, dilation, before, after;  // The image's size, and the padding on each side.
};

struct Axes {
  Axis at[RANK];
};

struct Sizes {
  int at[RANK];
};
