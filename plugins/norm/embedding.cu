// The sum of one row from each of up to three tables, and its norm.
#include "alarm.cuh"
#include "rows.cuh"

template <class Id>
struct Lookup {
  const Id* ids;
  const X* table;
  Rows of_ids;
  int length;
  float gain;

  // An id that is out of range reads row 0.
  __device__ __forceinline__ int checked(long long id, Alarm alarm) const {
    if (id >= -length && id < length) return id < 0 ? id + length : id;
    alarm.raise();
    return 0;
  }
};

KERNEL(THREADS)
embed(Lookup<Id0> a, Lookup<Id1> b, Lookup<Id2> c, Alarm alarm, const Residual* residual, Rows of_residual, Rows rows,
      Epilogue epilogue) {
  const Normaliser normaliser(epilogue);
  const int row = min(own_row(), rows.count - 1), added = of_residual.paired(row, rows);
  const int places[] = {a.of_ids.paired(row, rows), b.of_ids.paired(row, rows), c.of_ids.paired(row, rows)};
  pdl_wait();
  const long long ids[] = {a.ids[places[0]], TABLES > 1 ? b.ids[places[1]] : 0, TABLES > 2 ? c.ids[places[2]] : 0};
  const int found[] = {a.checked(ids[0], alarm), TABLES > 1 ? b.checked(ids[1], alarm) : 0,
                       TABLES > 2 ? c.checked(ids[2], alarm) : 0};
  Part<X> first, second, third;
  Part<Residual> rest;
  first.load(a.table, found[0]);
  if constexpr (TABLES > 1) second.load(b.table, found[1]);
  if constexpr (TABLES > 2) third.load(c.table, found[2]);
  if constexpr (HAS_RESIDUAL) rest.load(residual, added);
  float v[STEPS][PACK];
  EACH_PACK EACH_ELEMENT {
    v[n][i] = first.at(n, i) * a.gain;
    if constexpr (TABLES > 1) v[n][i] += second.at(n, i) * b.gain;
    if constexpr (TABLES > 2) v[n][i] += third.at(n, i) * c.gain;
    if constexpr (HAS_RESIDUAL) v[n][i] += rest.at(n, i);
  }
  normaliser.finish(v, own_row() < rows.count);
}
