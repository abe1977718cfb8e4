// Each of GROUPS warpgroups takes 64 queries. In step n it multiplies them by key tile n, and the
// weights of the step before by value tile n - 1, so one tile's softmax hides the other product.
#include "../hopper.cuh"
#include "softmax.cuh"

// A tile is stored as PANELS swizzled panels of COLUMNS each. The copy engine pads with zeros.
constexpr int ROW = 2 * COLUMNS, PANELS = (D + COLUMNS - 1) / COLUMNS;
constexpr int QUERY_BYTES = 64 * ROW * PANELS, TILE_BYTES = KEYS * ROW * PANELS;

extern "C" __global__ void __launch_bounds__(128 * GROUPS, BLOCKS)
attend(const __grid_constant__ Problem p, MAP q, MAP k, MAP v, MAP out) {
  __shared__ unsigned long long barriers[2 * STAGES];
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
  const unsigned queries = shared_tiles(), stages = queries + GROUPS * QUERY_BYTES;
  const unsigned own = queries + group * QUERY_BYTES;
  Place at = place_of_block<64 * GROUPS>(p);
  const bool is_loader = threadIdx.x == 128 * (GROUPS - 1);
  const int key_batch = p.k.batch ? at.batch : 0;
  int tiles;

  const auto full = [&](int step) { return shared_address(barriers + step % STAGES); };
  const auto empty = [&](int step) { return full(step) + 8 * STAGES; };
  const auto stage = [&](int step) { return stages + step % STAGES * 2 * TILE_BYTES; };
  const auto load = [&](int step) {
    const int bytes = (step < tiles ? TILE_BYTES : 0) + (step ? TILE_BYTES : GROUPS * QUERY_BYTES);
    expect_bytes(full(step), bytes);
    for (int panel = 0; panel < PANELS; ++panel) {
      const unsigned target = stage(step) + panel * KEYS * ROW, barrier = full(step);
      const int x = panel * COLUMNS;
      if (step < tiles) load_tile(target, k, barrier, x, at.first + step * KEYS, at.key_head, key_batch);
      if (step) load_tile(target + TILE_BYTES, v, barrier, x, at.first + (step - 1) * KEYS, at.key_head, key_batch);
      else for (int g = 0; g < GROUPS; ++g)
        load_tile(queries + g * QUERY_BYTES + panel * 64 * ROW, q, barrier, x, at.row + 64 * g, at.head, at.batch);
    }
  };

  if (is_loader) {
    prefetch(q), prefetch(k), prefetch(v), prefetch(out);
    for (int s = 0; s < STAGES; ++s) init_barrier(full(s), 1), init_barrier(empty(s), 4 * GROUPS);
    publish();
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  find_lengths<64 * GROUPS, 128 * GROUPS>(p, at);
  tiles = (at.last - at.first + KEYS - 1) / KEYS;
  if (is_loader)
    for (int step = 0; step < STAGES && step <= tiles; ++step) load(step);

  float scores[KEYS / 2], sums[PANELS * COLUMNS / 2] = {};
  unsigned weights[KEYS / 4];
  Softmax softmax(p, at);

  const auto start_scores = [&](int step) {
    const auto a = describe<ROW>(own), b = describe<ROW>(stage(step));
    begin_products();
    multiply_tiles<T, false>(scores, a, b);
#pragma unroll
    for (int x = 16; x < D; x += 16) {
      const int panel = x / COLUMNS, within = x % COLUMNS * 2;
      multiply_tiles<T, true>(scores, a + (panel * 64 * ROW + within) / 16, b + (panel * KEYS * ROW + within) / 16);
    }
    commit_products();
  };
  const auto start_sums = [&](int step) {
    const auto b = describe<ROW>(stage(step) + TILE_BYTES, KEYS * ROW);
    pin(sums);
    begin_products();
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n) multiply_held<T>(sums, weights + 4 * n, b + n * ROW);
    commit_products();
  };

  await(full(0), 0);
  start_scores(0);
  await_products<0>(), pin(scores);
  if (lane() == 0) arrive(empty(0));
  softmax.weigh(scores, p, at.first);
  narrow(scores, weights);

  // The groups take the tensor cores in turn, so that some multiply while others exponentiate.
  constexpr bool TURNS = GROUPS > 1;
  if (TURNS && group == GROUPS - 1 && tiles > 1) pass(1, 256);
  for (int step = 1; step < tiles; ++step) {
    await(full(step), step / STAGES);
    if (TURNS) meet(1 + group, 256);
    start_scores(step);
    start_sums(step);
    if (TURNS && (group < GROUPS - 1 || step < tiles - 1)) pass(1 + (group + 1) % GROUPS, 256);
    if (is_loader && step - 1 + STAGES <= tiles) {
      await(empty(step - 1), (step - 1) / STAGES);
      load(step - 1 + STAGES);
    }
    __syncwarp();
    await_products<1>(), pin(scores);
    softmax.weigh(scores, p, at.first + step * KEYS);
    pin(scores);
    await_products<0>(), pin(sums);
    if (lane() == 0) arrive(empty(step));
    softmax.rescale(sums);
    narrow(scores, weights);
  }
  await(full(tiles), tiles / STAGES);
  start_sums(tiles);
  await_products<0>(), pin(sums);
  // Not sooner: the next kernel's blocks would crowd onto the few processors that have room.
  asm volatile("griddepcontrol.launch_dependents;");
  softmax.finish(sums);

  unsigned results[PANELS * COLUMNS / 4];  // They leave through the place where the queries were.
  narrow(sums, results);
  meet(4 + group, 128);
  const int row = threadIdx.x % 128 / 32 * 16 + lane() % 16;
#pragma unroll
  for (int x = 0; x < D; x += 16) {
    const unsigned within = swizzled<ROW>(row * ROW + x % COLUMNS * 2 + lane() / 16 * 16), *r = results + x / 4;
    store_matrices(own + x / COLUMNS * 64 * ROW + within, r[0], r[1], r[2], r[3]);
  }
  publish();
  meet(4 + group, 128);
  if (threadIdx.x % 128 == 0) {
    for (int panel = 0; panel < PANELS; ++panel)
      store_tile(own + panel * 64 * ROW, out, panel * COLUMNS, at.row + 64 * group, at.head, at.batch);
    await_stores();
  }
}
