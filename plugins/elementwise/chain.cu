// A chain of elementwise nodes and changes of layout. source.py writes `Arguments` and `run`.

KERNEL(256) chain(const Arguments arguments, Alarm alarm) {
  pdl_wait();
  run(arguments, alarm);
}
