// Stands in for prom-client, which would take a third of a history's time. The oracle reads no metric.
class Metric {
  inc(): void {}
  set(): void {}
  observe(): void {}
  zero(): void {}
}

export { Metric as Counter, Metric as Gauge, Metric as Histogram, Metric as Registry };
